"""SIGTERM, with which a scheduler asks for a machine back shortly before it takes it."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_asked = threading.Event()


class Stopped(BaseException):
    """Like `KeyboardInterrupt` it is no `Exception`, so no handler of errors swallows it."""


class _Handler:
    def __init__(self, grace: float) -> None:
        self._overdue = grace == 0
        self.timer = threading.Timer(min(grace, threading.TIMEOUT_MAX), self._expire)
        self.timer.daemon = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        first = not _asked.is_set()
        _asked.set()
        if self._overdue:
            # The signal may come again, and must not cut the cleaning up short.
            self._overdue = False
            raise Stopped
        if first:
            self.timer.start()

    def _expire(self) -> None:
        self._overdue = True
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def deferred(grace: float = math.inf) -> Iterator[Callable[[], bool]]:
    """Yields whether SIGTERM has come. `grace` seconds after it, the block ends with `Stopped`."""
    if threading.current_thread() is not threading.main_thread():
        yield _asked.is_set
        return
    handler = _Handler(grace)
    outer = signal.signal(signal.SIGTERM, handler)
    try:
        yield _asked.is_set
    finally:
        handler.timer.cancel()
        # None stands for a handler that was not installed from Python.
        signal.signal(signal.SIGTERM, signal.SIG_DFL if outer is None else outer)
        if not isinstance(outer, _Handler):
            _asked.clear()
