"""The order of a pipeline's work: interleaved one-forward-one-backward."""

import functools
from collections import deque
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    batch: int
    stage: int
    backward: bool

    @property
    def next_stage(self) -> int:
        return self.stage - 1 if self.backward else self.stage + 1


Action = tuple[Literal["compute", "send", "receive"], Pass]
"""What is sent or received is the result of its pass."""


@functools.cache
def programs(ranks: int, virtual: int, batches: int, trained_from: int) -> list[list[Action]]:
    """Each rank's actions. Gradients go back as far as the stage `trained_from`.

    All ranks post their messages in one order, that of a simulated run. So none can wait for
    another in a circle, even where a link serves one message at a time, as NCCL's does.
    """
    stages = ranks * virtual
    timed: list[list[tuple[tuple[int, bool, Pass], Action]]] = [[] for _ in range(ranks)]
    orders = [
        [
            p
            for p in _order(rank, ranks, virtual, batches)
            if not p.backward or p.stage >= trained_from
        ]
        for rank in range(ranks)
    ]
    for work, (start, end) in simulate(orders, stages).items():
        timed[work.stage % ranks].append(((start, True, work), ("compute", work)))
        if (trained_from if work.backward else 0) <= work.next_stage < stages:
            timed[work.stage % ranks].append(((end, False, work), ("send", work)))
            timed[work.next_stage % ranks].append(((end, False, work), ("receive", work)))
    return [[action for _, action in sorted(actions)] for actions in timed]


def _order(rank: int, ranks: int, virtual: int, batches: int) -> list[Pass]:
    """Batches move in rounds of `ranks`. The last round is planned in full, then thinned out."""
    slots = [
        (first + offset, chunk)
        for first in range(0, batches, ranks)
        for chunk in range(virtual)
        for offset in range(ranks)
    ]
    forward = [Pass(batch, chunk * ranks + rank, False) for batch, chunk in slots]
    backward = [Pass(batch, (virtual - 1 - chunk) * ranks + rank, True) for batch, chunk in slots]
    later = ranks - rank - 1
    ahead = later if virtual == 1 else 2 * later + (virtual - 1) * ranks
    steady = [work for pair in zip(forward[ahead:], backward, strict=False) for work in pair]
    order = forward[:ahead] + steady + backward[len(steady) // 2 :]
    return [work for work in order if work.batch < batches]


def simulate(orders: list[list[Pass]], stages: int) -> dict[Pass, tuple[int, int]]:
    """When each pass starts and ends, if a backward pass takes twice as long as a forward one."""
    queues, free = [deque(order) for order in orders], [0] * len(orders)
    times: dict[Pass, tuple[int, int]] = {}
    while any(queues):
        known = len(times)
        for rank, queue in enumerate(queues):
            while queue:
                work = queue[0]
                before = work._replace(stage=2 * work.stage - work.next_stage)
                if 0 <= before.stage < stages and before not in times:
                    break
                start = max(free[rank], times.get(before, (0, 0))[1])
                free[rank] = start + 1 + work.backward
                times[queue.popleft()] = start, free[rank]
        if len(times) == known:
            raise RuntimeError("the pipeline's ranks would wait for each other")
    return times
