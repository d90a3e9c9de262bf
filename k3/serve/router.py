"""Cache-aware routing: each conversation has a primary replica and a secondary one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from k3.config.engine import ServeConfig
from k3.infer import Completion
from k3.seeds import derive
from k3.serve.errors import ApiError
from k3.serve.replica import Replica, ReplicaLost
from k3.serve.worker import Order

ATTEMPTS = 3
"""A request that outlives no replica may be what kills them."""
PATIENCE_SECONDS = 120.0
"""How long a request waits when every replica is down."""


def ranking(names: Sequence[str], conversation: int) -> list[str]:
    """Rendezvous hashing: when a replica leaves, only its own conversations move."""
    return sorted(names, key=lambda name: derive(conversation, name))


class Router:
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
