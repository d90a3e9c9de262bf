"""The right to work on one key. A process that is killed gives it up."""

import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from filelock import FileLock, Timeout

from k3.artifacts.volume import Volume


def lease(
    volume: Volume, key: str, waiting: Callable[[], None], beat: float = 10.0
) -> AbstractContextManager[None]:
    """Blocks until the key is free, and calls `waiting` first if it is not."""
    name = f"leases/{key}"
    return _lock(volume, name, waiting) if volume.is_local else _beat(volume, name, waiting, beat)


@contextmanager
def _lock(volume: Volume, name: str, waiting: Callable[[], None]) -> Iterator[None]:
    """The operating system drops a file lock with its process."""
    lock = FileLock(volume.local(name))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        waiting()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _beat(volume: Volume, name: str, waiting: Callable[[], None], beat: float) -> Iterator[None]:
    """An object store has no locks, so the holder keeps rewriting a file."""
    holder = uuid.uuid4().hex
    if not _claim(volume, name, holder):
        waiting()
        while not _claim(volume, name, holder):
            _wait_for_release(volume, name, beat)
    done = threading.Event()

    def renew() -> None:
        for count in itertools.count():
            if done.wait(beat):
                return
            volume.write(name, f"{holder} {count}")

    heart = threading.Thread(target=renew, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        volume.remove(name)


def _claim(volume: Volume, name: str, holder: str) -> bool:
    try:
        volume.fs.pipe_file(volume.path(name), holder.encode(), mode="create")
    except FileExistsError:
        return False
    return True


def _wait_for_release(volume: Volume, name: str, beat: float) -> None:
    """Six missed beats mean a dead holder. Counting them needs no agreement between clocks."""
    last, missed = volume.read(name), 0
    while last is not None and missed < 6:
        time.sleep(beat)
        current = volume.read(name)
        last, missed = current, missed + 1 if current == last else 0
    if last is not None:
        volume.remove(name)
