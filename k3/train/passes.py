"""An objective's forward and backward passes over a step's examples, on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.model import K3, CausalLM
from k3.model.balance import SignalTotals
from k3.model.device import autocast
from k3.model.layer import Signals
from k3.model.parallel.mesh import RankGroup
from k3.model.parallel.pipeline import Pipeline
from k3.model.parallel.shard import Shard
from k3.records.batch import Batch
from k3.train.batching import Examples, own_micro_batches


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
    examples: Examples,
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
    mesh.world.wait()
    share = share_prefixes or not isinstance(model, K3)
    share &= mesh.pipeline.size == mesh.context.size == 1
    own = own_micro_batches(model, examples, compute.micro_batch_tokens, share)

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
        tokens = [len(p.batch.tokens) for p in own]
        Pipeline(model, tokens, total, observe, after_backward, compute.precision).run()
    else:
        for index in range(len(own)):
            value = total(index)
            if torch.is_grad_enabled():
                value.backward()
                after_backward(0)
    if mesh.world.size > 1:
        totals.merge(mesh.world, mesh.replicas)
    return totals
