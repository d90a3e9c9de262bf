"""Puts a site's choice of device and precision into effect."""

import ctypes
import functools
import mmap
import platform
import warnings
from contextlib import AbstractContextManager

import torch

from k3.config.compute import Compute
from k3.errors import UserError
from k3.kernels.dispatch import select
from k3.kernels.native import bf16_unit

HEAP_BYTES = 2**32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -3, -4, 14


def prepare(compute: Compute) -> torch.device:
    device = torch.device(compute.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"the site's compute.device is {compute.device}, "
            f"and PyTorch finds {torch.cuda.device_count()} CUDA devices"
        )
    select(compute.kernels)
    if device.type == "cpu" and compute.precision == "bf16" and not bf16_unit():
        warnings.warn("this processor has no bf16 products, so k3 computes in fp32", stacklevel=1)
    if compute.threads:
        torch.set_num_threads(compute.threads)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        _keep_memory()
    return device


@functools.cache
def _keep_memory() -> None:
    """By default each activation goes back to the kernel, and is faulted in again a step later."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if __import__("os").environ.get("NOTHP"): return
    # Grows the heap without touching it, to ask for huge pages there.
    libc.mallopt(_M_MMAP_MAX, 0)
    if start := libc.malloc(ctypes.c_size_t(HEAP_BYTES)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(HEAP_BYTES), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    libc.mallopt(_M_MMAP_MAX, 65536)


def autocast(compute: Compute) -> AbstractContextManager[object]:
    """Products in the site's precision. Weights, norms, routers and states stay in fp32."""
    kind = torch.device(compute.device).type
    enabled = compute.precision == "bf16" and (kind != "cpu" or bf16_unit() is not None)
    return torch.autocast(kind, torch.bfloat16, enabled=enabled)
