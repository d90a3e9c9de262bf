"""An engine that is driven by messages, in a thread of this process or in a Ray actor."""

import asyncio
import gc
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from k3.chat import load_renderer
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer.engine import Completion, Request, Sampling
from k3.infer.site import open_served
from k3.infer.steering import Steerer, Steering, grammar_vocabulary

SLICE_SECONDS = 0.004
"""The worker looks for new orders so often, or after each pass if that takes longer."""
STREAM_SECONDS = 0.04
"""A stream's tokens go out in bunches: a message for each would cost as much as making it."""


@dataclass(frozen=True)
class Order:
    request: Request
    sampling: Sampling
    live: bool
    """Whether its tokens are wanted as they come. The first always is."""
    steering: Steering | None = None


Report = dict[int, Completion | UserError]
"""By order, its new tokens, which are `paused` unless they are its last."""


@dataclass
class _Progress:
    order: int
    live: bool
    steerer: Steerer | None
    sent: int = 0


class Worker:
    def __init__(self, folder: Path, compute: Compute, draft: bool) -> None:
        self.engine = open_served(folder, compute, draft=draft)
        self._vocabulary = grammar_vocabulary(load_renderer(folder))
        self._tickets: dict[int, int] = {}
        self._progress: dict[int, _Progress] = {}
        self._streamed = 0.0

    def advance(self, orders: Mapping[int, Order], cancelled: Sequence[int]) -> Report:
        """Works until there is something to tell, or for a slice of time."""
        report: Report = {}
        if tickets := [self._tickets[order] for order in cancelled if order in self._tickets]:
            self.engine.pause(tickets)
            for ticket in tickets:
                self._close(ticket)
        for number, order in orders.items():
            try:
                self._open(number, order)
            except UserError as refusal:
                report[number] = refusal
        deadline = time.monotonic() + SLICE_SECONDS
        while self._progress and not report and time.monotonic() < deadline:
            for ticket, whole in self.engine.step().items():
                progress = self._close(ticket)
                report[progress.order] = _from(whole, progress.sent)
                if progress.steerer and (error := progress.steerer.error):
                    report[progress.order] = UserError(f"the format could not be kept to: {error}")
            report |= self._news()
        return report

    def _open(self, number: int, order: Order) -> None:
        steerer = None
        if order.steering:
            steerer = Steerer(
                order.steering, order.request.tokens, order.sampling.stop_ids, self._vocabulary
            )
        ticket = self.engine.submit(order.request, replace(order.sampling, steerer=steerer))
        self._tickets[number], self._progress[ticket] = (
            ticket,
            _Progress(number, order.live, steerer),
        )

    def _news(self) -> Report:
        report: Report = {}
        if due := time.monotonic() > self._streamed + STREAM_SECONDS:
            self._streamed = time.monotonic()
        for ticket, progress in self._progress.items():
            if not progress.sent or (due and progress.live):
                piece = self.engine.peek(ticket, progress.sent)
                if piece.tokens:
                    report[progress.order] = piece
                    progress.sent += len(piece.tokens)
        return report

    def _close(self, ticket: int) -> _Progress:
        progress = self._progress.pop(ticket)
        del self._tickets[progress.order]
        return progress


def _from(whole: Completion, start: int) -> Completion:
    return replace(
        whole,
        tokens=whole.tokens[start:],
        log_probs=whole.log_probs[start:],
        alternatives=whole.alternatives[start:],
        prompt_scores=[] if start else whole.prompt_scores,
        experts=None,
        entropies=None,
    )


def overlook_imports() -> None:
    """Python puts a full collection off until it has a quarter as many new objects as old ones.

    With PyTorch's among them, a server would hoard garbage, and then stall for a long pause.
    """
    gc.freeze()
    gc.collect()


class WorkerHost(Protocol):
    async def start(self) -> None:
        """Loads the model, afresh if it was loaded before."""

    def advance(
        self, orders: Mapping[int, Order], cancelled: Sequence[int]
    ) -> "asyncio.Future[Report]": ...

    def stop(self) -> None: ...


class ThreadHost:
    def __init__(self, folder: Path, compute: Compute, draft: bool) -> None:
        self._arguments = (folder, compute, draft)
        self._thread = ThreadPoolExecutor(1, "k3-engine")
        self.worker: Worker | None = None

    async def start(self) -> None:
        self.worker = await asyncio.wrap_future(self._thread.submit(Worker, *self._arguments))

    def advance(
        self, orders: Mapping[int, Order], cancelled: Sequence[int]
    ) -> "asyncio.Future[Report]":
        assert self.worker
        return asyncio.wrap_future(self._thread.submit(self.worker.advance, orders, cancelled))

    def stop(self) -> None:
        self.worker = None


class RayHost:
    """Needs an open `ray_session`, and the model's folder at the same path on every node."""

    def __init__(self, folder: Path, compute: Compute, draft: bool) -> None:
        self._arguments = (folder, compute, draft)
        spans = compute.engine.vllm.tensor_parallel if compute.engine.name == "vllm" else 1
        self.gpus = 0 if compute.device == "cpu" else spans
        self.actor: Any = None

    async def start(self) -> None:
        import ray

        self.actor = ray.remote(num_cpus=0, num_gpus=self.gpus)(ReplicaActor).remote()
        if refusal := await self.actor.load.remote(*self._arguments):
            raise refusal

    def advance(
        self, orders: Mapping[int, Order], cancelled: Sequence[int]
    ) -> "asyncio.Future[Report]":
        return asyncio.wrap_future(self.actor.advance.remote(orders, cancelled).future())

    def stop(self) -> None:
        import ray

        if self.actor:
            ray.kill(self.actor)
            self.actor = None


class ReplicaActor:
    def load(self, folder: Path, compute: Compute, draft: bool) -> UserError | None:
        """A mistake is returned, since Ray would wrap a raised one in a traceback."""
        overlook_imports()
        try:
            self._worker = Worker(folder, compute, draft)
        except UserError as mistake:
            return mistake
        return None

    def advance(self, orders: Mapping[int, Order], cancelled: Sequence[int]) -> Report:
        return self._worker.advance(orders, cancelled)
