"""What one size class of requests may hold of one replica."""

import asyncio

from k3.config.compute import Compute
from k3.config.engine import SizeClass
from k3.serve.errors import ApiError


class Budget:
    """First come, first served. A request that exceeds the whole budget runs alone."""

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
