"""Where a worker lives: in a thread of this process, or in a Ray actor."""

import asyncio
import gc
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from k3.config.compute import Compute
from k3.errors import UserError
from k3.serve.worker import Order, Report, Worker


def overlook_imports() -> None:
    """Python puts a full collection off until it has a quarter as many new objects as old ones.

    With PyTorch's among them, a server would hoard garbage, and then stall for a long pause.
    """
    gc.freeze()
    gc.collect()


class Host(Protocol):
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
