"""Runs a user's code under a time limit, and turns whatever goes wrong in it into one message.

On the main thread the code runs in place, since reward functions often set alarms of their own,
and a signal interrupts it. Elsewhere it runs on a daemon thread, which is abandoned if it hangs
and so cannot keep the process alive.
"""

import asyncio
import faulthandler
import inspect
import logging
import math
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from k3.errors import InfrastructureError, UserError

T = TypeVar("T")
Stack = list[traceback.FrameSummary]

NOTICE_SECONDS = 30.0
"""After which the terminal is told what the run is waiting for."""
LAST_RESORT_SECONDS = 15.0
"""Past a limit, after which code that neither a signal nor a thread can get past ends the process.

Such code holds the interpreter's lock, or swallows every exception.
"""
_TICK_SECONDS = 0.2
_STANDARD_ERROR = 2

_K3 = str(Path(__file__).parents[1] / "_")[:-1]
_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


class UserCodeError(UserError):
    """A user's environment or reward function raised, exited, hung or returned the wrong type."""


@dataclass(frozen=True)
class Guard:
    subject: str
    """Such as "the environment my_envs:Reverse"."""
    problem: str
    """What it is working on; empty if on none."""
    seconds: float | None
    """None for k3's own code, which is called directly: its faults are not the user's."""

    def __call__(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        work = partial(function, *arguments, **keywords)
        if self.seconds is None:
            return work()
        call = _Call(self, function, time.monotonic(), self.seconds)
        if threading.current_thread() is threading.main_thread():
            with self._reporting(call), _interrupted(call), _WATCHDOG.watching(call):
                return call.run(work)
        with self._reporting(call), _WATCHDOG.watching(call):
            future: Future[T] = _ABANDONABLE.submit(call.run, work)
            return call.result(future)

    def start(self, function: Callable[..., Any], awaitable: Awaitable[T]) -> Callable[[], T]:
        """Sets off what an `async` function returned, and gives the way to wait for its result."""
        call = _Call(self, function, time.monotonic(), self.seconds or math.inf, awaitable)
        outcome: Future[T] = Future()

        async def run() -> None:
            call.thread = threading.get_ident()
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:  # `SystemExit` would end the loop that all share.
                outcome.set_exception(error)

        task = asyncio.run_coroutine_threadsafe(run(), _event_loop())

        def result() -> T:
            try:
                with self._reporting(call), _WATCHDOG.watching(call):
                    return call.result(outcome)
            finally:
                task.cancel()

        return result

    def fault(self, what: str, function: Callable[..., Any], stack: Stack | None = None) -> str:
        line = _users_line(stack or [], function)
        return f"{self.subject} {what}{line}" + (f", on {self.problem}" if self.problem else "")

    def wrong(self, function: Callable[..., Any], what: str) -> UserCodeError:
        return UserCodeError(self.fault(what, function))

    @contextmanager
    def _reporting(self, call: "_Call") -> Iterator[None]:
        try:
            yield
        except (InfrastructureError, UserCodeError):
            raise
        except _Overdue as overdue:
            what = f"did not return in {call.seconds:g} seconds, and was"
            fault = self.fault(what, call.function, overdue.stack)
            raise UserCodeError(f"{fault}; if it needs longer, raise timeout_seconds") from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            stack = list(traceback.extract_tb(error.__traceback__))
            raise UserCodeError(self.fault(_deed(error), call.function, stack)) from error


def _deed(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({'' if error.code is None else repr(error.code)})"
    cause = " ".join(str(error).split())[:500]
    if isinstance(error, UserError):
        return f"failed ({cause})"
    return f"raised {type(error).__name__}" + (f" ({cause})" if cause else "")


def _users_line(stack: Stack, function: Callable[..., Any]) -> str:
    """The innermost that is the user's own; failing that, where the function is defined."""
    while isinstance(function, partial):
        function = function.func
    plain = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    code = getattr(plain, "__code__", None)
    own = code.co_filename if code and not code.co_filename.startswith(_K3) else None
    others = (_K3, "<frozen", "<string>", *_LIBRARIES)
    frames = [f for f in stack if f.filename == own or not f.filename.startswith(others)]
    if not frames and code and own:
        frames = [traceback.FrameSummary(own, code.co_firstlineno, code.co_name)]
    if not frames:
        return ""
    frame = frames[-1]
    return f" at {frame.filename}:{frame.lineno}" + (f" `{frame.line[:120]}`" if frame.line else "")


class _Overdue(BaseException):
    """No `Exception`, so that the code which it interrupts does not swallow it."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack


@dataclass(eq=False)
class _Call:
    guard: Guard
    function: Callable[..., Any]
    started: float
    seconds: float
    awaitable: object = None
    thread: int | None = field(default=None, init=False)
    """Where it is running now."""
    noticed: bool = field(default=False, init=False)

    @property
    def left(self) -> float:
        return self.started + self.seconds - time.monotonic()

    def run(self, work: Callable[[], T]) -> T:
        self.thread = threading.get_ident()
        try:
            return work()
        finally:
            self.thread = None

    def result(self, future: Future[T]) -> T:
        if not wait([future], min(max(0, self.left), threading.TIMEOUT_MAX)).done:
            raise _Overdue(self.stack())
        return future.result()

    def stack(self) -> Stack:
        """The calls that led to where it is, without those that led to the guard."""
        frames, waiting = [], self.awaitable
        while frame := getattr(waiting, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            waiting = getattr(waiting, "cr_await", None)
        return list(traceback.StackSummary.extract(frames)) or _below_guard(
            sys._current_frames().get(self.thread or 0)
        )


def _below_guard(frame: FrameType | None) -> Stack:
    stack = list(traceback.extract_stack(frame)) if frame else []
    ours = [i for i, entry in enumerate(stack) if (entry.filename, entry.name) == (__file__, "run")]
    return stack[ours[-1] + 1 :] if ours else stack


@contextmanager
def _interrupted(call: _Call) -> Iterator[None]:
    """The watchdog signals code that waits. The timer signals code that holds the lock in C."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if call.thread and call.left <= 0:
            raise _Overdue(_below_guard(frame))

    # Not SIGALRM, which the user's code may use. The handler stays, since a signal may be late.
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class _Watchdog:
    """One thread for all calls, which lives only while there are some."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: set[_Call] = set()
        self._awake = False

    @contextmanager
    def watching(self, call: _Call) -> Iterator[None]:
        with self._lock:
            self._calls.add(call)
            if not self._awake:
                self._awake = True
                self._set_last_resort()
                threading.Thread(target=self._watch, name="k3-watchdog", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._calls.discard(call)

    def _set_last_resort(self) -> None:
        left = min(call.left for call in self._calls) + LAST_RESORT_SECONDS
        faulthandler.dump_traceback_later(
            min(max(left, 1e-3), 1e8), exit=True, file=_STANDARD_ERROR
        )

    def _watch(self) -> None:
        main = threading.main_thread().ident
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not (calls := list(self._calls)):
                    faulthandler.cancel_dump_traceback_later()
                    self._awake = False
                    return
                self._set_last_resort()
            for call in calls:
                if call.left <= 0 and main and call.thread == main:
                    signal.pthread_kill(main, signal.SIGVTALRM)
                elif time.monotonic() - call.started > NOTICE_SECONDS and not call.noticed:
                    call.noticed = True
                    what = f"has run for {NOTICE_SECONDS:g} of its {call.seconds:g} seconds, and is"
                    logging.getLogger(__name__).warning(
                        "%s", call.guard.fault(what, call.function, call.stack())
                    )


class DaemonPool:
    """Like `ThreadPoolExecutor`, except that the process does not wait for its threads to exit."""

    def __init__(self, name: str, threads: float = math.inf) -> None:
        self._name, self._most = name, threads
        self._changed = threading.Condition()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = self._busy = 0
        self._closed = False

    def submit(self, function: Callable[..., T], /, *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._queue.append((future, partial(function, *arguments)))
            if self._threads < min(self._most, self._busy + len(self._queue)):
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._changed.notify()
        return future

    def close(self, timeout: float | None = None) -> None:
        """Cancels what has not begun, and waits for the rest."""
        with self._changed:
            self._closed = True
            while self._queue:
                self._queue.pop()[0].cancel()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    self._threads -= 1
                    self._changed.notify_all()
                    return
                future, work = self._queue.popleft()
                self._busy += 1
            try:
                settle = partial(future.set_result, work())
            except BaseException as error:
                settle = partial(future.set_exception, error)
            with self._changed:
                self._busy -= 1
            settle()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since the clients that `async` functions keep are bound to theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="k3-async-rewards", daemon=True).start()
    return loop


_WATCHDOG = _Watchdog()
_ABANDONABLE = DaemonPool("k3-user-code")
