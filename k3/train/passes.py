"""An objective's forward and backward passes over a step's examples, on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.model import K3, CausalLM
from k3.model.balance import SignalTotals
from k3.model.device import autocast
from k3.model.layer import Signals
from k3.model.parallel.mesh import RankGroup
from k3.model.parallel.pipeline import Pipeline
from k3.model.parallel.shard import MicroBatch, Shard, rank_micro_batches
from k3.records.batch import Batch, Example, joined_runs, positions

CPU_ACTIVATIONS = 2**31
"""Bytes that a published model's micro-batch may take on a CPU, where a larger one is no faster."""
ACTIVATION_BYTES = 96
"""What a layer keeps for the backward pass, for each number of its input: about 24 in fp32."""


@dataclass(frozen=True)
class Loss:
    """Sums over a batch. Only the learner divides, by the count of the whole step."""

    total: Tensor
    count: Tensor
    signals: Signals
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Further sums to report as means."""


Objective = Callable[[CausalLM, Batch], Loss]
"""It calls the model once, before it uses any of its parts, and its total depends on the output."""


class StepTotals(SignalTotals):
    """What a step's micro-batches and ranks add up to."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0.0))

    def add(self, loss: Loss) -> None:
        for name, value in {"loss": loss.total, "count": loss.count, **loss.sums}.items():
            self.sums[name] = self.sums[name] + value.detach()

    def merge(self, world: RankGroup, replicas: RankGroup) -> None:
        every = world.gather({name: value.cpu() for name, value in self.sums.items()})
        self.sums.clear()
        for sums in every:
            for name, value in sums.items():
                self.sums[name] = self.sums[name] + value
        _reduce([*self.loads.values(), *self.histograms.values()], replicas.sum)
        _reduce(list(self.largest_logits.values()), replicas.max)


def _reduce(tensors: list[Tensor], reduction: Callable[[Tensor], Tensor]) -> None:
    if tensors:
        flat = reduction(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def run_passes(
    model: CausalLM,
    objective: Objective,
    examples: Sequence[Example],
    compute: Compute,
    after_backward: Callable[[int], None] = lambda stage: None,
    *,
    share_prefixes: bool = False,
) -> StepTotals:
    """All ranks call this with the same examples. Under `no_grad` there is no backward pass.

    With `share_prefixes` K3 computes a micro-batch's common prompts once, but not across a pipeline
    or a context. A `transformers` model always does.
    """
    mesh, totals = model.mesh, StepTotals()
    share = share_prefixes or not isinstance(model, K3)
    share &= mesh.pipeline.size == mesh.context.size == 1
    own = _micro_batches(model, examples, compute.micro_batch_tokens, share)

    def observe(index: int, signals: Signals) -> None:
        totals.observe(signals, own[index].counts)

    def total(index: int) -> Tensor:
        with autocast(compute):
            loss = objective(
                model, replace(own[index].batch, share_prefixes=share).to(model.device)
            )
        observe(index, loss.signals)
        if not own[index].counts:
            return loss.total * 0
        totals.add(loss)
        return loss.total

    if isinstance(model, Shard) and mesh.pipeline.size > 1:
        Pipeline(model, [len(p.batch.tokens) for p in own], total, observe, after_backward).run()
    else:
        for index in range(len(own)):
            value = total(index)
            if torch.is_grad_enabled():
                value.backward()
                after_backward(0)
    if mesh.world.size > 1:
        totals.merge(mesh.world, mesh.replicas)
    return totals


def _micro_batches(
    model: CausalLM, examples: Sequence[Example], tokens: int, share: bool
) -> list[MicroBatch]:
    if not isinstance(model, K3) and model.device.type == "cpu":
        token_bytes = ACTIVATION_BYTES * len(model.layers) * model.hidden_size
        tokens = min(tokens, max(512, CPU_ACTIVATIONS // token_bytes))
    if getattr(model, "packs", False) and model.mesh.world.size == 1:
        return [MicroBatch(Batch.pack(own)) for own in pack_by_prompt(examples, tokens)]
    return rank_micro_batches(model, examples, tokens, by_prompt=share)


def pack_by_prompt(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """In order, counting a shared prefix once. Only a group that fits in no batch is divided."""
    batches: list[list[Example]] = [[]]
    size = 0

    def added(more: Sequence[Example]) -> int:
        neighbours = pairwise([*batches[-1][-1:], *more])
        return positions(more) - sum(_shared(before, own) for before, own in neighbours)

    for _, grouped in groupby(joined_runs(examples), lambda run: _prompt(run[0])):
        runs = list(grouped)
        for index, run in enumerate(runs):
            if batches[-1] and size + added(run if index else list(chain(*runs))) > tokens:
                batches.append([])
                size = 0
            size += added(run)
            batches[-1] += run
    return [batch for batch in batches if batch]


def _prompt(example: Example) -> list[int]:
    length = 0 if example.weights is None else int((example.weights != 0).argmax())
    return list(example.tokens[: length + 1])


def _shared(before: Example, own: Example) -> int:
    """As `SharedPrefixes` counts: a sequence always computes its last position."""
    most = max(0, min(len(before.tokens) - 1, len(own.tokens) - 2))
    return int(np.equal(before.tokens[:most], own.tokens[:most]).cumprod().sum())
