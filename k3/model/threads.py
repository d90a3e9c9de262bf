"""Keeps OpenMP's threads from spinning while other processes want the cores.

A thread that waits for its team spins for milliseconds, which is fastest on an idle machine. On a
busy one it burns the very time that its team needs, and a step takes thirty times as long. GNU
OpenMP hardly spins once it has more threads than cores, so a team of sleepers is kept for as long
as the machine is busy. The threads that compute stay as many, and so every result stays the same.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from pathlib import Path

import torch

SAMPLE_SECONDS = 0.25
TOLERATED_CORES = 0.3


def yield_when_busy() -> None:
    has_team = torch.backends.openmp.is_available() and torch.get_num_threads() > 1
    if has_team and sys.platform == "linux":
        _start_watching()


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, args=(torch.get_num_threads(),), daemon=True).start()


def _watch(threads: int) -> None:
    while True:
        if is_busy(threads):
            # A team lasts as long as the thread that started it.
            leader = threading.Thread(target=_oversubscribe, args=(threads,), daemon=True)
            leader.start()
            leader.join()


def _oversubscribe(threads: int) -> None:
    openmp = ctypes.CDLL(torch._C.__file__)  # Whichever copy PyTorch is linked with.
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)
    while is_busy(threads):
        pass


def is_busy(threads: int) -> bool:
    """Whether, over the next moment, other processes leave fewer cores than there are threads."""
    cores = os.sched_getaffinity(0)
    started, before = time.monotonic(), _seconds_of_others(cores)
    time.sleep(SAMPLE_SECONDS)
    taken = (_seconds_of_others(cores) - before) / (time.monotonic() - started)
    return taken > max(0, len(cores) - threads) + TOLERATED_CORES


def _seconds_of_others(cores: set[int]) -> float:
    names = {f"cpu{core}" for core in cores}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    # The columns user, nice and system.
    ticks = sum(int(ticks) for row in rows if row[0] in names for ticks in row[1:4])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
