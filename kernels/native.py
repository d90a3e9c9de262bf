"""Builds the C++ kernels for this processor, once, and calls them.

They take plain pointers and include no PyTorch header, so they compile in seconds.
"""

import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any, Literal, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

ROWS = 64
"""Tokens in each partial sum of a weight's gradient; mirrors simd.h."""

_SOURCES = Path(__file__).parent
_FLAGS = "-O3 -std=c++17 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math".split()  # noqa: SIM905
_FLAGS += ["-fno-strict-aliasing", "-fvisibility-inlines-hidden", "-march=native"]
if platform.machine() == "x86_64":
    _FLAGS += ["-mprefer-vector-width=512"]
if platform.system() == "Darwin":
    _FLAGS += ["-undefined", "dynamic_lookup"]

_functions: dict[str, Any] = {}


@functools.cache
def library() -> ctypes.PyDLL | None:
    """The compiled kernels, or None, with a warning, where they cannot be built."""
    try:
        return ctypes.PyDLL(str(_build(os.environ.get("CXX", "g++"))))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        warnings.warn(
            "k3's C++ kernels could not be built, so it uses PyTorch's, which are several times "
            f"slower. Install g++, or name a compiler with OpenMP in CXX. Cause: {cause}",
            stacklevel=1,
        )
        return None


def _build(compiler: str) -> Path:
    def compile_(*arguments: str, source: str = "") -> str:
        command = [compiler, *_FLAGS, "-x", "c++", "-", *arguments]
        return subprocess.run(
            command, input=source, text=True, capture_output=True, check=True
        ).stdout

    units = sorted(_SOURCES.glob("*/cpu.cpp"))
    # The predefined macros name the compiler's version and the processor's features.
    digest = hashlib.sha256((compile_("-dM", "-E") + " ".join(_FLAGS)).encode())
    for path in [*sorted(_SOURCES.glob("*.h")), *units]:
        digest.update(path.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "k3"
    target = folder / f"kernels-{digest.hexdigest()[:16]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / target.name
            compile_("-iquote", str(_SOURCES), "-o", str(built), source=_source(units))
            built.replace(target)
    return target


def _source(units: list[Path]) -> str:
    lines = ['#include "python.h"', *(f'#include "{unit.parent.name}/cpu.cpp"' for unit in units)]
    names = re.findall(r'extern "C" void (\w+)', "".join(unit.read_text() for unit in units))
    return "\n".join(lines + [f"EXPORT({name})" for name in names])


@functools.cache
def bf16_unit() -> Literal["amx", "avx512"] | None:
    """What this processor multiplies bf16 with. Emulated, it is many times slower than fp32."""
    if torch.cpu._is_amx_tile_supported():
        return "amx"
    return "avx512" if torch.cpu._is_avx512_bf16_supported() else None


def call(name: str, *arguments: Tensor | NDArray[Any] | tuple[Tensor, ...] | float | None) -> None:
    """Each argument takes its parameter's C++ type: an array is its address, and None is null."""
    if name not in _functions:
        bind = getattr(library(), f"python_{name}")
        bind.restype = ctypes.py_object
        _functions[name] = bind()
    _functions[name](*arguments)


class _Unrecorded:
    """Stands in for autograd's context."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def run(function: type[torch.autograd.Function], *arguments: object) -> Tensor:
    """`function.apply`. In decoding, autograd's bookkeeping would take longer than the kernel."""
    if torch.is_grad_enabled():
        return cast(Tensor, function.apply(*arguments))
    return cast(Tensor, function.forward(_Unrecorded(), *arguments))


def dense(x: Tensor) -> Tensor:
    """`x` as the kernels read it: contiguous fp32."""
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def partial_sums(tokens: int, width: int) -> Tensor:
    return torch.zeros(-(-tokens // ROWS), width, dtype=torch.float32, device="cpu")
