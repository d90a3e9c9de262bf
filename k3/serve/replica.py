"""The engines as the server sees them: budgets, restarts and cache-aware routing."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import count

from k3.config.compute import Compute, ServeConfig, SizeClass
from k3.infer.engine import Completion
from k3.seeds import derive
from k3.serve.requests import ApiError
from k3.serve.worker import Order, Report, WorkerHost


class Budget:
    """What one size class may hold of one replica. A request that exceeds it all runs alone."""

    def __init__(self, size: SizeClass, compute: Compute) -> None:
        self.size = size
        self.sequences = max(1, int(size.share * compute.max_sequences))
        self.tokens = int(size.share * compute.engine.cache_tokens)
        self.running: dict[int, int] = {}
        self.waiting: dict[int, tuple[int, asyncio.Event]] = {}
        self._claimed = 0

    def has_room(self, claim: int) -> bool:
        return not self.waiting and self._fits(claim)

    def _fits(self, claim: int) -> bool:
        within = len(self.running) < self.sequences and self._claimed + claim <= self.tokens
        return within or not self.running

    async def acquire(self, order: int, claim: int) -> None:
        """The caller releases the order whatever happens, even if this is cancelled."""
        if not self.has_room(claim) and len(self.waiting) >= self.size.queue:
            message = f"too many prompts of up to {self.size.prompt_tokens} tokens are waiting"
            raise ApiError(429, f"{message}; try again soon", code="rate_limit_exceeded")
        self.waiting[order] = (claim, turn := asyncio.Event())
        self._admit()
        await turn.wait()

    def release(self, order: int) -> None:
        self.waiting.pop(order, None)
        self._claimed -= self.running.pop(order, 0)
        self._admit()

    def _admit(self) -> None:
        while self.waiting:
            order, (claim, turn) = next(iter(self.waiting.items()))
            if not self._fits(claim):
                return
            del self.waiting[order]
            self.running[order] = claim
            self._claimed += claim
            turn.set()


PING_SECONDS = 1.0
LONGEST_BACKOFF = 30.0
STALLED_SECONDS = 30.0
"""A replica whose pass takes longer is not reported as healthy."""

log = logging.getLogger(__name__)


class ReplicaLost(Exception):
    pass


class Replica:
    def __init__(self, name: str, host: WorkerHost, compute: Compute) -> None:
        self.name, self.host = name, host
        self.budgets = [Budget(size, compute) for size in compute.engine.serve.classes]
        self.up = asyncio.Event()
        self.restarts = 0
        self._numbers = count()
        self._streams: dict[int, tuple[asyncio.Queue[Completion | Exception], Budget]] = {}
        self._orders: dict[int, Order] = {}
        self._cancelled: list[int] = []
        self._work = asyncio.Event()
        self._heard = time.monotonic()

    @property
    def healthy(self) -> bool:
        return self.up.is_set() and time.monotonic() - self._heard < STALLED_SECONDS

    async def start(self) -> None:
        await self.host.start()
        self._heard = time.monotonic()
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
            self._heard = time.monotonic()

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


ATTEMPTS = 3
"""A request that outlives no replica may be what kills them."""
PATIENCE_SECONDS = 120.0
"""How long a request waits when every replica is down."""


def ranking(names: Sequence[str], conversation: int) -> list[str]:
    """Rendezvous hashing: when a replica leaves, only its own conversations move."""
    return sorted(names, key=lambda name: derive(conversation, name))


class ReplicaRouter:
    def __init__(self, replicas: Sequence[Replica], config: ServeConfig) -> None:
        self.replicas, self.classes = {r.name: r for r in replicas}, config.classes

    def size_of(self, tokens: int) -> int:
        return sum(tokens > size.prompt_tokens for size in self.classes[:-1])

    async def generate(self, order: Order, conversation: int) -> AsyncGenerator[Completion, None]:
        """If its replica is lost, the order goes on elsewhere from its last delivered token."""
        request, size = order.request, self.size_of(len(order.request.tokens))
        written: list[int] = []
        for _ in range(ATTEMPTS):
            tokens, left = [*request.tokens, *written], request.max_tokens - len(written)
            rest = replace(order, request=replace(request, tokens=tokens, max_tokens=left))
            replica = await self._choose(conversation, size, request.claim)
            try:
                async with aclosing(replica.run(rest, size)) as pieces:
                    async for piece in pieces:
                        written += piece.tokens
                        yield piece
                return
            except ReplicaLost:
                continue
        raise ApiError(500, f"{ATTEMPTS} replicas failed while they held this request")

    async def _choose(self, conversation: int, size: int, claim: int) -> Replica:
        """The primary has the cache. The secondary takes over when that is down or full."""
        while not (up := [name for name, replica in self.replicas.items() if replica.up.is_set()]):
            await self._recovery()
        pair = [self.replicas[name] for name in ranking(up, conversation)[:2]]
        free = (replica for replica in pair if replica.budgets[size].has_room(claim))
        return next(free, min(pair, key=lambda replica: len(replica.budgets[size].waiting)))

    async def _recovery(self) -> None:
        waits = [asyncio.create_task(replica.up.wait()) for replica in self.replicas.values()]
        try:
            back, _ = await asyncio.wait(
                waits, timeout=PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for wait in waits:
                wait.cancel()
        if not back:
            raise ApiError(503, "no replica is running; the server's log says why")
