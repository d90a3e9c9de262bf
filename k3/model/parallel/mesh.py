"""The groups of processes that train one model together, and their collectives.

The backward pass is an exchange too, so every rank must reach it: use the result, if only an empty
slice of it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from k3.config.compute import ParallelConfig

T = TypeVar("T")


@dataclass(frozen=True)
class RankGroup:
    """Ranks that call each method together. For a rank alone, each is the identity."""

    members: tuple[int, ...] = (0,)
    """Their ranks in the world."""
    rank: int = 0
    """This process's place among them."""
    handle: distributed.ProcessGroup | None = None
    _passes: list[Callable[[], Callable[[], None] | None]] = field(
        default_factory=list, compare=False, repr=False
    )

    @property
    def size(self) -> int:
        return len(self.members)

    def share(self, count: int) -> range:
        """This rank's run of so many things."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        if self.handle is not None:
            distributed.all_reduce(x, distributed.ReduceOp.SUM, self.handle)
        return x

    def max(self, x: Tensor) -> Tensor:
        if self.handle is not None:
            distributed.all_reduce(x, distributed.ReduceOp.MAX, self.handle)
        return x

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        if self.handle is not None:
            distributed.broadcast(x, self.members[source], self.handle)
        return x

    def stack(self, x: Tensor) -> Tensor:
        """[...] -> [ranks, ...]"""
        if self.handle is None:
            return x[None]
        every = x.new_empty(self.size, *x.shape)
        distributed.all_gather(list(every.unbind()), x.contiguous(), self.handle)
        return every

    def nominate(self, join: Callable[[], Callable[[], None] | None]) -> int:
        """Numbers a sharded model's pass. `join` is a weak reference to this rank's part in it."""
        self._passes.append(join)
        return len(self._passes)

    def vote(self, wanted: int) -> None:
        """Returns when it is this pass's turn, and joins the others' until then."""
        while (chosen := int(self.max(torch.tensor(wanted, device="cpu")))) != wanted:
            if (join := self._passes[chosen - 1]()) is None:
                raise RuntimeError("another rank still runs a model that this one has let go")
            join()

    def wait(self) -> None:
        """Returns once all ranks have come this far, as `gather` and `first` do."""
        self.vote(0)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.handle is not None:
            self.wait()
            distributed.all_gather_object(values, value, self.handle)
        return values

    def first(self, value: T) -> T:
        """The first rank's value."""
        box: list[Any] = [value]
        if self.handle is not None:
            self.wait()
            distributed.broadcast_object_list(box, self.members[0], self.handle)
        value = box[0]
        return value


@dataclass(frozen=True)
class Mesh:
    """Ranks are laid out as [pipeline, data, context, expert]: neighbours trade the most.

    With `config.context_first`, the last two change places.
    """

    config: ParallelConfig
    world: RankGroup
    pipeline: RankGroup
    context: RankGroup
    expert: RankGroup
    replicas: RankGroup
    """Ranks that hold the same layers."""
    expert_replicas: RankGroup
    """Ranks that hold the same routed experts."""
    ends: RankGroup
    """The ranks of the pipeline's first and last stage, which both embed tokens."""
    data_rank: int
    """Which of the `data × expert` parts of a step's examples this rank works on."""

    @property
    def sharded(self) -> bool:
        """Whether a pass needs weights that other ranks hold."""
        return self.config.splits_weights

    @staticmethod
    @functools.cache
    def of(config: ParallelConfig) -> "Mesh":
        """All ranks call this together."""
        if config.ranks == 1:
            alone = RankGroup()
            return Mesh(config, alone, alone, alone, alone, alone, alone, alone, data_rank=0)
        if not distributed.is_initialized() or distributed.get_world_size() != config.ranks:
            raise RuntimeError(f"this process is not one of {config.ranks} ranks; see ranks.py")
        grid = np.arange(config.ranks).reshape(config.pipeline, config.data, config.context, -1)
        if config.context_first:
            grid = grid.reshape(config.pipeline, config.data, config.expert, -1).swapaxes(2, 3)

        def along(ranks: NDArray[np.int64], *axes: int) -> RankGroup:
            lines = np.moveaxis(ranks, axes, range(-len(axes), 0))
            lines = np.sort(lines.reshape(-1, np.prod([ranks.shape[axis] for axis in axes])))
            return _group(tuple(map(tuple, lines.tolist())), config.timeout_seconds)

        _, data, _, expert = map(int, np.argwhere(grid == distributed.get_rank())[0])
        return Mesh(
            config,
            world=along(grid, 0, 1, 2, 3),
            pipeline=along(grid, 0),
            context=along(grid, 2),
            expert=along(grid, 3),
            replicas=along(grid, 1, 2, 3),
            expert_replicas=along(grid, 1, 2),
            ends=along(grid[sorted({0, config.pipeline - 1})], 0, 1, 2, 3),
            data_rank=data * config.expert + expert,
        )


@functools.cache
def _group(lines: tuple[tuple[int, ...], ...], timeout: float) -> RankGroup:
    """Every rank helps to make each line a group, and keeps the one that it is in."""
    rank = distributed.get_rank()
    own = RankGroup((rank,))
    for line in lines:
        if len(line) > 1:
            handle = distributed.new_group(list(line), timedelta(seconds=timeout))
            if rank in line:
                own = RankGroup(line, line.index(rank), handle)
    return own


# Exchanges that carry gradients back.


class RowCounts(NamedTuple):
    """Rows for each rank, and from each."""

    sent: list[int]
    received: list[int]

    @property
    def back(self) -> "RowCounts":
        return RowCounts(self.received, self.sent)


def all_to_all(group: RankGroup, x: Tensor, split: RowCounts) -> Tensor:
    """Without a gradient."""
    y = x.new_empty(sum(split.received), *x.shape[1:])
    distributed.all_to_all_single(y, x.contiguous(), split.received, split.sent, group.handle)
    return y


class Exchange:
    """An all-to-all of x's rows, which travel behind whatever is computed before `wait`.

    Autograd runs later operations first. So the gradient sets out where `wait` was called, is
    awaited where the exchange began, and travels behind the backward pass of the same work.
    """

    def __init__(self, group: RankGroup, x: Tensor, split: RowCounts, *sources: Tensor) -> None:
        """`sources`: what x is made from, if on some ranks it does not depend on them."""
        self._flight = flight = _Flight(group, split)
        self._ticket = _Begin.apply(flight, x, *sources)  # type: ignore[no-untyped-call]

    def wait(self) -> Tensor:
        y: Tensor = _End.apply(self._flight, self._ticket)  # type: ignore[no-untyped-call]
        return y


class _Flight:
    """The autograd graph keeps this, so it holds tensors only while they travel."""

    def __init__(self, group: RankGroup, split: RowCounts) -> None:
        self.group, self.split = group, split

    def begin(self, x: Tensor, back: bool = False) -> Tensor:
        """Returns an empty tensor, which ties the two ends together in the graph."""
        sent, received = self.split.back if back else self.split
        self.y = x.new_empty(sum(received), *x.shape[1:])
        self.work = distributed.all_to_all_single(
            self.y, x.contiguous(), received, sent, self.group.handle, async_op=True
        )
        return x.new_empty(0, dtype=torch.float32)

    def end(self) -> Tensor:
        self.work.wait()
        y = self.y
        del self.y, self.work
        return y


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, x: Tensor, *sources: Tensor) -> Tensor:
        ctx.flight, ctx.sources = flight, len(sources)
        return flight.begin(x)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.flight.end(), *[None] * ctx.sources


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, _: Tensor) -> Tensor:
        ctx.flight = flight
        return flight.end()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        return None, ctx.flight.begin(dy, back=True)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: RankGroup, x: Tensor, *sources: Tensor) -> Tensor:
        ctx.group, ctx.sources = group, len(sources)
        return group.stack(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ones = [1] * ctx.group.size
        return None, all_to_all(ctx.group, dy, RowCounts(ones, ones)).sum(0), *[None] * ctx.sources


def stack(group: RankGroup, x: Tensor, *sources: Tensor) -> Tensor:
    """[...] -> [ranks, ...]. `sources`: what x is made from, if on some ranks it is a constant."""
    y: Tensor = _Stack.apply(group, x, *sources)  # type: ignore[no-untyped-call]
    return y
