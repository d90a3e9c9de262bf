"""Which implementation of the operations runs."""

import importlib.util
import os
from typing import get_args

from torch import Tensor

from k3.config.compute import Kernels
from k3.errors import UserError
from k3.kernels import native

_site: Kernels = "auto"
_chosen: dict[bool, str] = {}
"""The implementation on a CPU, and on any other device."""


def select(kernels: Kernels) -> None:
    """Puts a site's choice into effect. `K3_KERNELS` overrides it."""
    global _site
    _site = kernels
    _chosen.clear()


def _choose(on_cpu: bool) -> str:
    wish = os.environ.get("K3_KERNELS") or _site
    if wish not in get_args(Kernels):
        raise UserError(f"K3_KERNELS is {wish!r}; it takes {', '.join(get_args(Kernels))}")
    if wish == "torch":
        return "torch"
    if on_cpu and wish != "triton":
        return "c++" if native.library() else "torch"
    if on_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("on a CPU, Triton's kernels run only with TRITON_INTERPRET=1")
    for module in ("triton", "fla") if wish == "fla" else ("triton",):
        if not importlib.util.find_spec(module):
            raise UserError(f"{module} is missing: install k3[gpu], or set compute.kernels: torch")
    # fla-core's KDA is tuned on GPUs, and ours has never been timed on one.
    return "triton+fla" if wish != "triton" and importlib.util.find_spec("fla") else "triton"


def _on(cpu: bool) -> str:
    return _chosen.get(cpu) or _chosen.setdefault(cpu, _choose(cpu))


def use_native(x: Tensor) -> bool:
    return x.is_cpu and _on(True) == "c++"


def use_triton(x: Tensor) -> bool:
    return (x.is_cpu or x.is_cuda) and _on(x.is_cpu).startswith("triton")


def use_fla(x: Tensor) -> bool:
    return x.is_cuda and _on(False) == "triton+fla"


def describe(device: str) -> str:
    return _on(device == "cpu")
