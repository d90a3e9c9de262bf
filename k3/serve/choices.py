"""Runs the choices of one request, and merges their pieces into one stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from k3.infer import Completion
from k3.serve.metrics import Metrics
from k3.serve.plans import Plan
from k3.serve.readers import Piece, Reader
from k3.serve.router import Router
from k3.serve.worker import Order


@dataclass
class Choice:
    plan: Plan
    reader: Reader
    live: bool
    cached: int | None = None
    """Known with the first token."""
    passes: int = 0

    async def pieces(self, router: Router) -> AsyncGenerator[Piece, None]:
        """A required call is enforced: the model thinks, and is then handed the call's start."""
        plan, ids = self.plan, self.reader.tokenizer
        request, given = plan.request, list[int]()
        if plan.forced and plan.thinking:
            thought = Order(request, replace(plan.sampling, stop=ids.close), self.live)
            async with aclosing(self._run(router, thought)) as parts:
                async for part in parts:
                    words = [token for token in part.tokens if token < ids.first_reserved]
                    given += words
                    yield self._read_given(words, cut=part.finish == "length")
                    if part.finish == "length":
                        return
        if plan.forced:
            room = request.max_tokens - len(given)
            yield self._read_given(plan.forced[:room], cut=room <= len(plan.forced))
            if room <= len(plan.forced):
                return
            tokens = [*request.tokens, *given, *plan.forced]
            request = replace(request, tokens=tokens, max_tokens=room - len(plan.forced))
        async with aclosing(self._run(router, Order(request, plan.sampling, self.live))) as parts:
            async for part in parts:
                yield (piece := self.reader.read(part))
                if piece.finish:
                    return

    def _read_given(self, tokens: list[int], *, cut: bool) -> Piece:
        unscored = np.zeros(len(tokens), np.float32)
        return self.reader.read(
            Completion(tokens, unscored, "length" if cut else "paused", 0, None, 0)
        )

    async def _run(self, router: Router, order: Order) -> AsyncGenerator[Completion, None]:
        before = self.passes
        async with aclosing(router.generate(order, self.plan.conversation)) as parts:
            async for part in parts:
                if self.cached is None:
                    self.cached = min(part.cached, len(self.plan.request.tokens))
                self.passes = before + part.passes
                yield part


async def merged(
    choices: Sequence[Choice], router: Router, metrics: Metrics, started: float
) -> AsyncGenerator[tuple[int, Piece], None]:
    """Each piece with its choice's index. Closing this ends them all."""
    pieces: asyncio.Queue[tuple[int, Piece] | Exception] = asyncio.Queue()

    async def run(index: int, choice: Choice) -> None:
        prompt = len(choice.plan.request.tokens)
        size, first = str(router.classes[router.size_of(prompt)].prompt_tokens), True
        try:
            async with aclosing(choice.pieces(router)) as own:
                async for piece in own:
                    if first and choice.cached is not None:
                        metrics.first_token.labels(size).observe(time.monotonic() - started)
                        metrics.tokens.labels("prompt").inc(prompt)
                        metrics.tokens.labels("cached").inc(choice.cached)
                        first = False
                    pieces.put_nowait((index, piece))
            metrics.duration.labels(size).observe(time.monotonic() - started)
        except Exception as error:
            pieces.put_nowait(error)
        finally:
            metrics.tokens.labels("completion").inc(choice.reader.tokens)
            metrics.passes.inc(choice.passes)

    tasks = [asyncio.create_task(run(*numbered)) for numbered in enumerate(choices)]
    try:
        unfinished = len(tasks)
        while unfinished:
            if isinstance(item := await pieces.get(), Exception):
                raise item
            unfinished -= item[1].finish is not None
            yield item
    finally:
        for task in tasks:
            task.cancel()
