"""The groups of processes that train one model together."""

import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, distributed

from k3.config.parallel import ParallelConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Ranks that call each method together. For a rank alone, each is the identity."""

    members: tuple[int, ...] = (0,)
    """Their ranks in the world."""
    rank: int = 0
    """This process's place among them."""
    handle: distributed.ProcessGroup | None = None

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

    def wait(self) -> None:
        """Returns once all ranks have come this far."""
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.handle is not None:
            distributed.all_gather_object(values, value, self.handle)
        return values

    def first(self, value: T) -> T:
        """The first rank's value."""
        box: list[Any] = [value]
        if self.handle is not None:
            distributed.broadcast_object_list(box, self.members[0], self.handle)
        value = box[0]
        return value


@dataclass(frozen=True)
class Mesh:
    """Ranks are laid out as [pipeline, data, context, expert]: neighbours trade the most."""

    config: ParallelConfig
    world: Group
    pipeline: Group
    context: Group
    expert: Group
    replicas: Group
    """Ranks that hold the same layers."""
    expert_replicas: Group
    """Ranks that hold the same routed experts."""
    ends: Group
    """The ranks of the pipeline's first and last stage, which both embed tokens."""
    lane: int
    """Which of the `data × expert` portions of a step's examples this rank works on."""

    @staticmethod
    @functools.cache
    def of(config: ParallelConfig) -> "Mesh":
        """All ranks call this together."""
        if config.ranks == 1:
            alone = Group()
            return Mesh(config, alone, alone, alone, alone, alone, alone, alone, lane=0)
        if not distributed.is_initialized() or distributed.get_world_size() != config.ranks:
            raise RuntimeError(f"this process is not one of {config.ranks} ranks; see ranks.py")
        shape = (config.pipeline, config.data, config.context, config.expert)
        grid = np.arange(config.ranks).reshape(shape)

        def along(ranks: NDArray[np.int64], *axes: int) -> Group:
            lines = np.moveaxis(ranks, axes, range(-len(axes), 0))
            lines = lines.reshape(-1, np.prod([ranks.shape[axis] for axis in axes]))
            return _group(tuple(map(tuple, lines.tolist())), config.timeout_seconds)

        _, data, _, expert = map(int, np.unravel_index(distributed.get_rank(), shape))
        return Mesh(
            config,
            world=along(grid, 0, 1, 2, 3),
            pipeline=along(grid, 0),
            context=along(grid, 2),
            expert=along(grid, 3),
            replicas=along(grid, 1, 2, 3),
            expert_replicas=along(grid, 1, 2),
            ends=along(grid[sorted({0, config.pipeline - 1})], 0, 1, 2, 3),
            lane=data * config.expert + expert,
        )


@functools.cache
def _group(lines: tuple[tuple[int, ...], ...], timeout: float) -> Group:
    """Every rank helps to make each line a group, and keeps the one that it is in."""
    rank = distributed.get_rank()
    own = Group((rank,))
    for line in lines:
        if len(line) > 1:
            handle = distributed.new_group(list(line), timedelta(seconds=timeout))
            if rank in line:
                own = Group(line, line.index(rank), handle)
    return own
