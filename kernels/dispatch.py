"""Which implementation of the operations runs."""

import functools
import os

from torch import Tensor

from k3.kernels import native


@functools.cache
def _native() -> bool:
    return os.environ.get("K3_KERNELS") != "torch" and native.library() is not None


def use_native(x: Tensor) -> bool:
    """C++ on a CPU, unless `K3_KERNELS=torch`; PyTorch on every other device."""
    return x.is_cpu and _native()


def describe(device: str) -> str:
    return "c++" if device == "cpu" and _native() else "torch"
