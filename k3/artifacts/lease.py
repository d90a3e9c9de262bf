"""The right to work on one key. A process that is killed gives it up."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from filelock import FileLock, Timeout

from k3.artifacts.volume import StoreFault, Volume

Check = Callable[[], None]
"""Raises `StoreFault` if another process has taken the lease over."""

RELEASED = "released"
MISSED_BEATS = 6


def lease(
    volume: Volume, key: str, waiting: Callable[[], None], beat: float = 10.0
) -> AbstractContextManager[Check]:
    """Blocks until the key is free, and calls `waiting` first if it is not."""
    name = f"leases/{key}"
    return _lock(volume, name, waiting) if volume.is_local else _beat(volume, name, waiting, beat)


@contextmanager
def _lock(volume: Volume, name: str, waiting: Callable[[], None]) -> Iterator[Check]:
    """The operating system drops a file lock with its process, and never before."""
    lock = FileLock(volume.local(name))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        waiting()
        lock.acquire()
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _beat(volume: Volume, name: str, waiting: Callable[[], None], beat: float) -> Iterator[Check]:
    """An object store has no locks, so the holder keeps rewriting the file of its term.

    Whoever creates the next term's file holds the lease. Nothing is ever deleted, so two that
    both find the holder dead cannot both take its place.
    """
    term = _claim(volume, name, waiting, beat)
    own, successor = f"{name}/{term}", f"{name}/{term + 1}"
    done = threading.Event()
    checked = time.monotonic()

    def renew() -> None:
        for count in itertools.count(1):
            if done.wait(beat):
                return
            _write(volume, own, str(count))

    def check() -> None:
        nonlocal checked
        # A lease that was whole less than a beat ago cannot have missed several since.
        if time.monotonic() - checked >= beat:
            if volume.read(successor) is not None:
                raise StoreFault(f"another run took over {volume.url(name)} while this one stalled")
            checked = time.monotonic()

    heart = threading.Thread(target=renew, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        done.set()
        heart.join()
        _write(volume, own, RELEASED)


def _claim(volume: Volume, name: str, waiting: Callable[[], None], beat: float) -> int:
    """A holder is dead once its file stands still. Seeing that needs no agreement of clocks."""
    seen, since = None, 0.0
    while True:
        term = max(map(int, volume.names(name)), default=0)
        state = volume.read(f"{name}/{term}") if term else None
        free = state in (None, RELEASED.encode())
        if (term, state) != seen:
            if seen is None and not free:
                waiting()
            seen, since = (term, state), time.monotonic()
        dead = time.monotonic() - since > MISSED_BEATS * beat
        if (free or dead) and volume.create(f"{name}/{term + 1}", "0"):
            return term + 1
        time.sleep(beat / 10)


def _write(volume: Volume, name: str, state: str) -> None:
    """A lease that cannot be written runs out by itself."""
    try:
        volume.write(name, state)
    except StoreFault as error:
        logging.getLogger(__name__).warning("a lease was not written: %s", error)
