"""Samplers: Ray actors that each run the site's engine and its episodes, on devices of their own.

A sampler starts from a model's config, and gets its weights as a stream in buckets. New ones pause
its episodes, even in mid-reply, and each token keeps the log-probability that it was drawn with.
"""

import asyncio
import copy
import logging
import math
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from k3.chat import Renderer, load_renderer
from k3.checkpoint import hub, stream
from k3.checkpoint.write import copy_companions
from k3.config.compute import Compute, ParallelConfig
from k3.errors import InfrastructureError, UserError
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.infer.vllm import VLLMEngine
from k3.model import CausalLM, Quantization
from k3.model.parallel.mesh import RankGroup
from k3.rl.episode import RolloutScheduler
from k3.rl.hosts import open_hosts
from k3.rl.partial import RolloutGroup
from k3.train import loading
from k3.workers import future_of, shared_session

BUCKET_BYTES = 2**28
DEATHS = 3
"""For each sampler, within one step, after which the stage stops."""
PARTING_SECONDS = 30.0


@dataclass(frozen=True)
class SamplerSetup:
    """All that a sampler needs but weights, on a machine that may not see the model's folder."""

    files: dict[str, bytes]
    """The config and the tokenizer."""
    precision: Quantization
    compute: Compute
    temperature: float
    paths: list[str] = field(default_factory=lambda: sys.path)
    trusts_remote_code: bool = field(default_factory=hub.trusts_remote_code)

    @classmethod
    def of(
        cls, folder: Path, model: CausalLM, chat: Renderer, compute: Compute, temperature: float
    ) -> Self:
        """`model` is the trainer's, which was loaded from `folder`."""
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(folder / hub.CONFIG, scratch)
            copy_companions(folder, Path(scratch))
            chat.save(Path(scratch))
            files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
        return cls(files, model.precision, compute, temperature)

    @contextmanager
    def open(self) -> Iterator[RolloutScheduler]:
        """In the sampler's process."""
        sys.path += [path for path in self.paths if path not in sys.path]
        if self.trusts_remote_code:
            os.environ[hub.TRUST] = "1"
        site = self.compute
        with tempfile.TemporaryDirectory(prefix="k3-sampler-") as scratch:
            for name, content in self.files.items():
                Path(scratch, name).write_bytes(content)
            engine, chat = self._engine(Path(scratch)), load_renderer(scratch)
            with open_hosts(site.sandbox, site.ray, site.env_threads) as hosts:
                yield RolloutScheduler(engine, chat, hosts, self.temperature, tool_passes=None)
            engine.close()

    def _engine(self, folder: Path) -> Engine:
        # Ray shows an actor its own GPUs alone.
        alone = {"parallel": ParallelConfig(), "device": self.compute.device.partition(":")[0]}
        compute = self.compute.model_copy(update=alone)
        if compute.engine.name == "vllm":
            return VLLMEngine(folder, compute, awaits=self.precision)
        return BuiltinEngine(loading.blank(folder, compute, self.precision), compute)


@dataclass(frozen=True)
class _Bucket:
    """Tensors as one array, which leaves a GPU in one copy and passes through Ray in none."""

    data: NDArray[np.uint8]
    layout: list[tuple[str, torch.dtype, tuple[int, ...]]]
    last: bool

    @classmethod
    def of(cls, tensors: Sequence[stream.Named], last: bool) -> Self:
        data = torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for _, tensor in tensors])
        layout = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors]
        return cls(data.numpy(force=True), layout, last)

    def tensors(self) -> Iterator[stream.Named]:
        start = 0
        for name, dtype, shape in self.layout:
            end = start + math.prod(shape) * dtype.itemsize
            yield name, torch.from_numpy(self.data[start:end].copy()).view(dtype).view(shape)
            start = end


# In a sampler's process.


class _Order(NamedTuple):
    """A link in the chain of what the engine's thread is to do between two passes."""

    work: Callable[[], object]
    done: Future[Any]
    following: "Future[_Order]"


class _Sampler:
    """The actor. One thread owns the engine, and the calls only leave orders for it."""

    def __init__(self, setup: SamplerSetup) -> None:
        self._groups: dict[int, tuple[RolloutGroup, Future[RolloutGroup]]] = {}
        self._buckets: SimpleQueue[tuple[_Bucket, Future[None]]] = SimpleQueue()
        self._loading: Future[None] | None = None
        self._next: Future[_Order] = Future()
        self._ended: Future[None] = Future()
        self._version, self._closing = 0, False
        threading.Thread(target=self._run, args=(setup, self._next), daemon=True).start()

    async def ready(self) -> None:
        await self._answer(self._order(lambda: None))

    async def feed(self, version: int, bucket: _Bucket) -> None:
        """Returns once the engine has taken it, and after the last once it has the new weights."""
        taken: Future[None] = Future()
        self._buckets.put((bucket, taken))
        loading = self._loading or self._order(lambda: self._load(version))
        self._loading = None if bucket.last else loading
        await self._answer(loading if bucket.last else taken)

    async def play(self, group: RolloutGroup) -> Any:
        """Returns the group once it is complete."""
        complete: Future[RolloutGroup] = Future()
        self._order(lambda: self._add(group, complete))
        return await self._answer(complete)

    async def snapshot(self, numbers: Collection[int]) -> Any:
        """Those of these groups that are in flight, as they stand."""
        return await self._answer(self._order(lambda: self._snapshot(numbers)))

    async def close(self) -> None:
        self._order(self._close)
        await self._answer(self._ended)

    def _order(self, work: Callable[[], object]) -> Future[Any]:
        order = _Order(work, Future(), Future())
        self._next.set_result(order)
        self._next = order.following
        return order.done

    @cached_property
    def _ending(self) -> "asyncio.Future[None]":
        return asyncio.wrap_future(self._ended)

    async def _answer(self, reply: Future[Any]) -> Any:
        """Raises what ended the engine's thread, if that comes first."""
        await asyncio.wait([asyncio.wrap_future(reply), self._ending], return_when=FIRST_COMPLETED)
        if not reply.done():
            raise self._ended.exception() or InfrastructureError("the sampler was closed")
        return reply.result()

    def _run(self, setup: SamplerSetup, order: Future[_Order]) -> None:
        try:
            with setup.open() as self._scheduler:
                self._serve(order)
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)

    def _serve(self, order: Future[_Order]) -> None:
        while not self._closing:
            if order.done() or not self._scheduler.busy:
                work, done, order = order.result()
                done.set_result(work())
            elif list(self._scheduler.advance(order)):
                self._hand_back()

    def _hand_back(self) -> None:
        for number, (group, complete) in list(self._groups.items()):
            if not group.unfinished:
                del self._groups[number]
                complete.set_result(group)

    def _add(self, group: RolloutGroup, complete: Future[RolloutGroup]) -> None:
        self._groups[group.number] = group, complete
        self._scheduler.resume(group.episodes)
        self._scheduler.add([group.episodes], self._version)
        self._hand_back()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._scheduler.pause()
        yield
        self._scheduler.add((group.episodes for group, _ in self._groups.values()), self._version)

    def _load(self, version: int) -> None:
        def tensors() -> Iterator[stream.Named]:
            while True:
                bucket, taken = self._buckets.get()
                yield from bucket.tensors()
                taken.set_result(None)
                if bucket.last:
                    return

        with self._paused():
            self._scheduler.engine.load_weights(tensors())
            self._version = version

    def _snapshot(self, numbers: Collection[int]) -> list[RolloutGroup]:
        groups = [self._groups[number][0] for number in numbers if number in self._groups]
        with self._paused():
            self._scheduler.snapshot(episode for group in groups for episode in group.episodes)
            self._hand_back()
        return copy.deepcopy([group for group in groups if group.unfinished])

    def _close(self) -> None:
        self._scheduler.pause()
        self._closing = True


# On the trainer's ranks.


class Samplers:
    """A rank's line to the samplers, by their numbers. The first rank starts and replaces them."""

    def __init__(self, setup: SamplerSetup, world: RankGroup) -> None:
        self.setup, self.world = setup, world
        self.serving: list[int] = []
        """Those that have the latest weights, and that this rank has not seen fail."""
        self._actors: dict[int, Any] = {}
        self._ready: dict[int, Future[None]] = {}
        """On the first rank, for every sampler that lives."""
        self._version: int | None = None
        self._deaths = 0
        self._count = setup.compute.ray.samplers or 0
        for _ in range(self._count if world.rank == 0 else 0):
            self._start()

    def play(self, sampler: int, group: RolloutGroup) -> Future[RolloutGroup]:
        return self._call(sampler, "play", group)

    def snapshot(self, sampler: int, numbers: Collection[int]) -> Future[list[RolloutGroup]]:
        return self._call(sampler, "snapshot", numbers)

    def answered(self, sampler: int, call: Future[Any]) -> bool:
        """Waits for a call. A sampler that fails one is replaced, but for a user's mistake."""
        if (error := call.exception()) is None:
            return True
        if isinstance(error, UserError):
            raise error
        self.serving = [other for other in self.serving if other != sampler]
        if sampler in self._ready:
            self._replace(sampler, error)
        return False

    def publish(self, model: CausalLM, version: int) -> None:
        """Streams the weights to every sampler that is ready. All ranks call this together.

        After the first time, a sampler that is still starting is waited for only if none is ready.
        """
        import ray

        self._deaths *= version == self._version
        takers = self._takers() if self.world.rank == 0 else []
        self.world.wait()
        self._version = version
        fed: dict[int, Future[None] | None] = dict.fromkeys(takers)
        buckets = stream.buckets(stream.tensors(model), BUCKET_BYTES)
        for tensors, following in pairwise(chain(buckets, [[]])):
            # The ranks gather a bucket while the samplers take the one before it.
            if alive := self._surviving(fed):
                bucket = ray.put(_Bucket.of(tensors, last=not following))
            fed = {sampler: self._call(sampler, "feed", version, bucket) for sampler in alive}
        loaded = self._surviving(fed)
        self.serving, actors = self.world.first((loaded, {n: self._actors[n] for n in loaded}))
        self._actors = actors | self._actors

    def close(self) -> None:
        import ray

        started = [sampler for sampler, ready in self._ready.items() if ready.done()]
        wait([self._call(sampler, "close") for sampler in started], PARTING_SECONDS)
        for sampler in self._ready:
            ray.kill(self._actors[sampler])

    def _surviving(self, calls: Mapping[int, Future[None] | None]) -> list[int]:
        return [own for own, call in calls.items() if call is None or self.answered(own, call)]

    def _takers(self) -> list[int]:
        seconds = self.setup.compute.parallel.timeout_seconds
        enough = ALL_COMPLETED if self._version is None else FIRST_COMPLETED
        done, _ = wait(self._ready.values(), seconds, enough)
        if not done:
            raise InfrastructureError(
                f"no sampler started in {seconds:g} seconds (compute.parallel.timeout_seconds); "
                "does the Ray cluster have the GPUs for one?"
            )
        return self._surviving({own: call for own, call in self._ready.items() if call in done})

    def _call(self, sampler: int, method: str, *arguments: object) -> Future[Any]:
        return future_of(getattr(self._actors[sampler], method).remote(*arguments), "a sampler")

    def _start(self) -> None:
        import ray

        compute, sampler = self.setup.compute, len(self._actors)
        declared: Any = ray.remote(_Sampler)
        self._actors[sampler] = declared.options(
            num_cpus=0,
            num_gpus=0 if compute.device == "cpu" else compute.sampler_devices,
            max_concurrency=2**20,
            scheduling_strategy="SPREAD",
        ).remote(self.setup)
        self._ready[sampler] = self._call(sampler, "ready")

    def _replace(self, sampler: int, cause: BaseException) -> None:
        import ray

        del self._ready[sampler]
        ray.kill(self._actors[sampler])
        self._deaths += 1
        if self._deaths >= DEATHS * self._count:
            text = f"samplers failed {self._deaths} times in one step: {cause}"
            raise InfrastructureError(text) from cause
        logging.getLogger(__name__).warning("a sampler is replaced: %s", cause)
        self._start()


@contextmanager
def open_samplers(setup: SamplerSetup, world: RankGroup) -> Iterator[Samplers]:
    """All ranks call this together."""
    compute = setup.compute
    gpus = None if compute.device == "cpu" or compute.ray.address else _spare_gpus(compute)
    with shared_session(compute.ray.address, world, gpus), closing(Samplers(setup, world)) as own:
        yield own


def _spare_gpus(compute: Compute) -> list[str]:
    """Those of this machine that no rank trains on."""
    count, ranks = torch.cuda.device_count(), compute.parallel.ranks
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:count] if listed else list(map(str, range(count)))
    first = torch.device(compute.device).index or 0
    spare = names[:first] + names[first + ranks :]
    if (needed := (compute.ray.samplers or 0) * compute.sampler_devices) > len(spare):
        raise UserError(
            f"compute.ray.samplers need {needed} GPUs beside the trainer's {ranks}, and PyTorch "
            f"finds {count} in all; use fewer, or give compute.ray.address"
        )
    return spare
