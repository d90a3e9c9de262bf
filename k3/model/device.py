"""Puts a site's choice of device and precision into effect."""

import ctypes
import platform
import resource
import sys
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from k3.config.compute import Compute
from k3.errors import UserError
from k3.kernels.dispatch import select
from k3.kernels.native import bf16_unit
from k3.model.threads import yield_when_busy

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def prepare(compute: Compute) -> torch.device:
    device = torch.device(compute.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"the site's compute.device is {compute.device}, "
            f"and PyTorch finds {torch.cuda.device_count()} CUDA devices"
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the current one.
    select(compute.kernels)
    if device.type == "cpu" and compute.precision == "bf16" and not bf16_unit():
        warnings.warn("this processor has no bf16 products, so k3 computes in fp32", stacklevel=1)
    if compute.threads:
        torch.set_num_threads(compute.threads)
    if device.type == "cpu":
        yield_when_busy()
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        _tune_allocator(frugal=compute.parallel.recompute or compute.parallel.fsdp)
    return device


def _tune_allocator(frugal: bool) -> None:
    """By default each activation goes back to the kernel, and is faulted in again a step later.

    Keeping them is faster. But the holes that they leave would undo much of what recomputation
    and ZeRO-3 save.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**18)
    libc.mallopt(_M_MMAP_MAX, 2**16 if frugal else 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held so far: on a GPU, in PyTorch's allocator."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts at the peak of the process that started this one.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def computes_in_bf16(compute: Compute) -> bool:
    return compute.precision == "bf16" and (compute.device != "cpu" or bf16_unit() is not None)


def autocast(compute: Compute) -> AbstractContextManager[object]:
    """Products in the site's precision. Weights, norms, routers and states stay in fp32."""
    kind = torch.device(compute.device).type
    return torch.autocast(kind, torch.bfloat16, enabled=computes_in_bf16(compute))
