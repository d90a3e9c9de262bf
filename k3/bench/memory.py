"""The most memory that a piece of work adds, what C++ allocates included."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch

from k3.errors import UserError

STATUS = Path("/proc/self/status")


def peak_bytes(work: Callable[[], object], device: str) -> int:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if not STATUS.exists():
        raise UserError("measuring a CPU's peak memory needs Linux")
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would reuse pages that count as resident.
    STATUS.with_name("clear_refs").write_text("5")  # Resets the peak.
    before = _peak()
    work()
    return _peak() - before


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())[0])
