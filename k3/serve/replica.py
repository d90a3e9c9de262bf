"""One engine as the server sees it: its budgets, its open requests, and its restarts."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from itertools import count

from k3.config.compute import Compute
from k3.infer import Completion
from k3.serve.budget import Budget
from k3.serve.hosts import Host
from k3.serve.worker import Order, Report

PING_SECONDS = 1.0
LONGEST_BACKOFF = 30.0

log = logging.getLogger(__name__)


class ReplicaLost(Exception):
    pass


class Replica:
    def __init__(self, name: str, host: Host, compute: Compute) -> None:
        self.name, self.host = name, host
        self.budgets = [Budget(size, compute) for size in compute.engine.serve.classes]
        self.up = asyncio.Event()
        self.restarts = 0
        self._numbers = count()
        self._streams: dict[int, tuple[asyncio.Queue[Completion | Exception], Budget]] = {}
        self._orders: dict[int, Order] = {}
        self._cancelled: list[int] = []
        self._work = asyncio.Event()

    async def start(self) -> None:
        await self.host.start()
        self.up.set()

    async def run(self, order: Order, size: int) -> AsyncGenerator[Completion, None]:
        """Closing this early gives the order's place back."""
        number, budget = next(self._numbers), self.budgets[size]
        try:
            await budget.acquire(number, order.request.claim)
            if not self.up.is_set():
                raise ReplicaLost
            pieces: asyncio.Queue[Completion | Exception] = asyncio.Queue()
            self._streams[number], self._orders[number] = (pieces, budget), order
            self._work.set()
            while True:
                if isinstance(piece := await pieces.get(), Exception):
                    raise piece
                yield piece
                if piece.finish != "paused":
                    return
        finally:
            if self._streams.pop(number, None) and not self._orders.pop(number, None):
                self._cancelled.append(number)
            budget.release(number)

    async def supervise(self) -> None:
        """Drives the worker for ever, and replaces it when it fails."""
        while True:
            try:
                await self._drive()
            except Exception:
                log.exception("replica %s failed, and starts again", self.name)
            self.up.clear()
            self._orders, self._cancelled = {}, []
            for number in list(self._streams):
                self._end(number, ReplicaLost())
            await self._restart()

    async def _drive(self) -> None:
        while True:
            if not self._streams and not self._cancelled:
                self._work.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING_SECONDS):
                        await self._work.wait()
            orders, cancelled, self._orders, self._cancelled = self._orders, self._cancelled, {}, []
            self._deliver(await self.host.advance(orders, cancelled))

    def _deliver(self, report: Report) -> None:
        for number, piece in report.items():
            if number not in self._streams:
                continue
            if isinstance(piece, Completion) and piece.finish == "paused":
                self._streams[number][0].put_nowait(piece)
            else:
                self._end(number, piece)

    def _end(self, number: int, last: Completion | Exception) -> None:
        """The budget is free at once, however slowly the client reads."""
        pieces, budget = self._streams.pop(number)
        pieces.put_nowait(last)
        budget.release(number)

    async def _restart(self) -> None:
        pause = 0.5
        while not self.up.is_set():
            self.restarts += 1
            try:
                self.host.stop()
                await self.start()
            except Exception:
                log.exception("replica %s did not start; next try in %g s", self.name, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_BACKOFF)
