"""Pipeline parallelism, with interleaved one-forward-one-backward."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.graph import GradientEdge, get_gradient_edge

from k3.config.compute import Precision
from k3.model.causal import Output
from k3.model.k3 import Passage
from k3.model.layer import Depth, Signals
from k3.model.parallel.shard import Shard
from k3.records.batch import Batch

# The order of a pipeline's work: interleaved one-forward-one-backward.


class Pass(NamedTuple):
    batch: int
    stage: int
    backward: bool

    @property
    def next_stage(self) -> int:
        return self.stage - 1 if self.backward else self.stage + 1


Action = tuple[Literal["compute", "send", "receive"], Pass]
"""What is sent or received is the result of its pass."""

MESSAGE_TIME = 0.5
"""In forward passes. A run that is planned with it asks for each input a pass ahead, if it can."""


@functools.cache
def programs(ranks: int, virtual: int, batches: int, trained_from: int) -> list[list[Action]]:
    """Each rank's actions. Gradients go back as far as the stage `trained_from`.

    All ranks post their messages in one order, that of a simulated run. So none can wait for
    another in a circle, even where a link serves one message at a time, as NCCL's does.
    """
    stages = ranks * virtual
    timed: list[list[tuple[tuple[float, bool, Pass], Action]]] = [[] for _ in range(ranks)]
    orders = [
        [
            p
            for p in _order(rank, ranks, virtual, batches)
            if not p.backward or p.stage >= trained_from
        ]
        for rank in range(ranks)
    ]
    for work, (start, end) in simulate(orders, stages, MESSAGE_TIME).items():
        timed[work.stage % ranks].append(((start, True, work), ("compute", work)))
        if (trained_from if work.backward else 0) <= work.next_stage < stages:
            timed[work.stage % ranks].append(((end, False, work), ("send", work)))
            timed[work.next_stage % ranks].append(((end, False, work), ("receive", work)))
    return [_prefetching(action for _, action in sorted(actions)) for actions in timed]


def _prefetching(actions: Iterable[Action]) -> list[Action]:
    """Moves each receive ahead of the passes before it, but of no other message."""
    program: list[Action] = []
    for action in actions:
        place = len(program)
        while action[0] == "receive" and place and program[place - 1][0] == "compute":
            place -= 1
        program.insert(place, action)
    return program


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


def simulate(
    orders: list[list[Pass]], stages: int, message_time: float = 0
) -> dict[Pass, tuple[float, float]]:
    """When each pass starts and ends, if a backward pass takes twice as long as a forward one."""
    queues, free = [deque(order) for order in orders], [0.0] * len(orders)
    times: dict[Pass, tuple[float, float]] = {}
    while any(queues):
        known = len(times)
        for rank, queue in enumerate(queues):
            while queue:
                work = queue[0]
                before = work._replace(stage=2 * work.stage - work.next_stage)
                if 0 <= before.stage < stages and before not in times:
                    break
                start = max(free[rank], times[before][1] + message_time if before in times else 0)
                free[rank] = start + 1 + work.backward
                times[queue.popleft()] = start, free[rank]
        if len(times) == known:
            raise RuntimeError("the pipeline's ranks would wait for each other")
    return times


# Runs a step's micro-batches through the stages of a pipeline.


class _HandedOn(Exception):
    """Ends the objective on a stage that has no head."""


@dataclass
class _Visit:
    """What a stage keeps of a micro-batch between its forward and its backward pass."""

    received: list[Tensor] = field(default_factory=list)
    sent: list[GradientEdge | None] = field(default_factory=list)
    """Where their gradients enter. The running sum itself is let go."""
    blocks: tuple[Tensor, ...] = ()
    kept: tuple[Tensor, ...] = ()
    """The blocks again, as the inputs of this rank's next stage, which leaves gradients on them."""
    loss: Tensor | None = None


def _edge(x: Tensor) -> GradientEdge | None:
    return get_gradient_edge(x) if x.requires_grad else None


class Pipeline:
    """The objective runs on every stage, up to its call of the model, and on the last to its end.

    A message is the blocks that its receiver has not seen in an earlier stage, the running sum
    and, for a draft, the taps. Gradients go back for the same tensors. Both travel in the site's
    precision, and blocks stay in it.
    """

    def __init__(
        self,
        model: Shard,
        tokens: Sequence[int],
        loss: Callable[[int], Tensor],
        observe: Callable[[int, Signals], None],
        after_backward: Callable[[int], None],
        precision: Precision,
    ) -> None:
        """`loss(i)` runs the objective on micro-batch i, of `tokens[i]` tokens.

        `observe` takes the signals of the earlier stages, and `after_backward` a stage's number.
        """
        self.model, self.tokens = model, tokens
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.loss, self.observe, self.after_backward = loss, observe, after_backward
        self.group, self.config = model.mesh.pipeline, model.mesh.config
        self.training = torch.is_grad_enabled()
        self.trained_from = model.trained_from if self.training else self.config.stages
        self.fuses = bool(model.meta_model.mtp and model.meta_model.mtp.fuse)
        self.visits: dict[tuple[int, int], _Visit] = {}
        self.arriving: dict[Pass, tuple[Tensor, distributed.Work | None]] = {}

    def run(self) -> None:
        group, virtual = self.group, self.config.virtual_stages
        program = programs(group.size, virtual, len(self.tokens), self.trained_from)[group.rank]
        result: list[Tensor] = []
        sending = None
        for action, work in program:
            if action == "compute":
                result = self._backward(work) if work.backward else self._forward(work)
            elif action == "receive":
                self._receive(work)
            else:
                if sending:
                    sending.wait()
                message = torch.stack([tensor.detach().to(self.dtype) for tensor in result])
                target = group.members[work.next_stage % group.size]
                sending = distributed.isend(message, target, group.handle)
        if sending:
            sending.wait()

    def _layout(self, stage: int) -> tuple[int, int, int]:
        """Of a stage's input: the blocks that its rank has already, the new ones, and the taps."""
        model = self.model
        first, earlier = model.layers_of(stage).start, stage - self.group.size
        known = model.blocks_before(model.layers_of(earlier).stop) if earlier >= 0 else 0
        return known, model.blocks_before(first) - known, model.taps_before(first) * self.fuses

    def _receive(self, work: Pass) -> None:
        _, blocks, taps = self._layout(max(work.stage, work.next_stage))
        shape = (blocks + 1 + taps, self.tokens[work.batch], self.model.config.width)
        message = torch.empty(shape, dtype=self.dtype, device=self.model.device)
        source = self.group.members[work.stage % self.group.size]
        self.arriving[work] = message, distributed.irecv(message, source, self.group.handle)

    def _take(self, work: Pass) -> list[Tensor]:
        message, arrival = self.arriving.pop(work)
        if arrival:
            arrival.wait()
        return [tensor.detach() for tensor in message]

    def _forward(self, work: Pass) -> list[Tensor]:
        model, (index, stage, _) = self.model, work
        visit = self.visits[index, stage] = _Visit()
        sent: list[Tensor] = []

        def forward(batch: Batch) -> Output:
            start = self._resume(work, visit) if stage else model.start(batch)
            passage = model.advance(start, model.layers_of(stage), batch)
            if stage == self.config.stages - 1:
                return model.finish(passage)
            # A model that the objective only consults, as a draft does its target, is not tuned.
            if torch.is_grad_enabled() == self.training:
                self.observe(index, passage.signals)
            depth, (known, _, taps) = passage.depth, self._layout(stage + 1)
            sent.extend([*depth.blocks[known:], depth.running, *passage.taps[:taps]])
            visit.sent = list(map(_edge, sent))
            if stage + self.group.size < self.config.stages:
                visit.blocks = depth.blocks
                visit.kept = tuple(b.detach().requires_grad_(b.requires_grad) for b in depth.blocks)
            raise _HandedOn

        with model.running(forward), suppress(_HandedOn):
            visit.loss = self.loss(index)
        if 0 <= stage - self.group.size < self.trained_from:
            del self.visits[index, stage - self.group.size]
        if stage < self.trained_from and stage + self.group.size >= self.config.stages:
            del self.visits[index, stage]
        return sent

    def _resume(self, work: Pass, visit: _Visit) -> Passage:
        index, stage, _ = work
        known, new, _ = self._layout(stage)
        for place, tensor in enumerate(self._take(Pass(index, stage - 1, False))):
            own = tensor.to(self.dtype if place < new else torch.float32, copy=True)
            visit.received.append(own.requires_grad_(stage > self.trained_from))
        kept = self.visits[index, stage - self.group.size].kept if known else ()
        running, *taps = visit.received[new:]
        if not self.fuses:
            taps = [running[:0]] * self.model.taps_before(self.model.layers_of(stage).start)
        return Passage(Depth((*kept, *visit.received[:new]), running), tuple(taps), Signals())

    def _backward(self, work: Pass) -> list[Tensor]:
        visit = self.visits.pop((work.batch, work.stage))
        if visit.loss is not None:
            visit.loss.backward()
        else:
            pairs = [
                *zip(visit.sent, self._take(work._replace(stage=work.stage + 1)), strict=True),
                *zip(map(_edge, visit.blocks), (block.grad for block in visit.kept), strict=True),
            ]
            roots = [(y, dy) for y, dy in pairs if y is not None and dy is not None]
            torch.autograd.backward([y for y, _ in roots], [dy for _, dy in roots])
        self.after_backward(work.stage)
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in visit.received]
