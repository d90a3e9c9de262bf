"""One optimiser step, whatever the objective."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.parallel import ParallelConfig
from k3.errors import UserError
from k3.model import K3
from k3.model.device import autocast
from k3.model.layer import Signals
from k3.model.mla import MLA
from k3.model.router import Router
from k3.optim import Muon, QuantileBalancer, learning_rate, qk_clip
from k3.parallel.mesh import Mesh
from k3.records.batch import Batch, Example, micro_batches

OPTIMIZER_FILE = "optimizer.safetensors"
WEIGHTS_FILE = "trained.safetensors"
FORMAT_VERSION = "1"


@dataclass(frozen=True)
class Loss:
    """Sums over a batch. Only the learner divides, by the count of the whole step."""

    total: Tensor
    count: Tensor
    signals: Signals
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Further sums to report as means."""


Objective = Callable[[K3, Batch], Loss]


class Learner:
    def __init__(
        self,
        model: K3,
        config: OptimizerConfig,
        steps: int,
        compute: Compute,
        balancer: QuantileBalancer | None = None,
    ) -> None:
        """`steps` is the schedule's length. Without a balancer the routers' biases stay frozen."""
        self.model, self.config, self.steps, self.compute = model, config, steps, compute
        self.balancer, self.mesh = balancer, Mesh.of(ParallelConfig())
        self.optimizer = Muon(model, config)
        self.done = 0
        for module in model.modules():
            if isinstance(module, Router):
                module.balancing = balancer is not None

    def step(self, objective: Objective, examples: Sequence[Example]) -> dict[str, float]:
        """Without any weighted token the schedule moves on and the weights do not."""
        lr = learning_rate(self.config, self.done, self.steps)
        self.done += 1
        tally = _Tally()
        for batch in micro_batches(examples, self.compute.micro_batch_tokens):
            with autocast(self.compute):
                loss = objective(self.model, batch.to(self.model.device))
            loss.total.backward()
            tally.add(loss)
        tally.reduce(self.mesh)
        count = float(tally.sums.pop("count", 0))
        metrics = {"lr": lr}
        if count:
            metrics |= {name: float(value) / count for name, value in tally.sums.items()}
            metrics["grad_norm"] = self._prepare_gradients(count)
            self.optimizer.step(lr)
            metrics |= self._after_update(tally)
        self.model.zero_grad()
        return metrics

    def _prepare_gradients(self, count: float) -> float:
        parameters = [p for p in self.optimizer.parameters.values() if p.grad is not None]
        for parameter in parameters:
            assert parameter.grad is not None
            self.mesh.world.sum(parameter.grad).div_(count)
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, self.config.clip, foreach=True))
        if not math.isfinite(norm):
            raise UserError(
                f"step {self.done}: the gradient is {norm}, so training has diverged; "
                "lower this stage's optimizer.lr"
            )
        return norm

    def _after_update(self, tally: "_Tally") -> dict[str, float]:
        metrics: dict[str, float] = {}
        for mla, largest in tally.largest_logits.items():
            top = float(largest.max())
            metrics["largest_logit"] = max(top, metrics.get("largest_logit", top))
            if top > self.config.qk_clip and any(p.requires_grad for p in mla.parameters()):
                qk_clip(mla, largest, self.config.qk_clip)
        if self.balancer:
            for router, histogram in tally.histograms.items():
                self.balancer.update(router, histogram)
        if tally.loads:
            loads = torch.stack(list(tally.loads.values())).float()
            metrics["busiest_expert"] = float((loads.amax(1) / loads.mean(1)).max())
        return metrics

    def replica(self) -> K3:
        """The whole model as it is now, to sample from."""
        return self.model

    def save_optimizer(self, folder: Path) -> None:
        state = self.optimizer.state_dict() | {"done": torch.tensor(self.done)}
        save_file(state, folder / OPTIMIZER_FILE, {"version": FORMAT_VERSION})

    def load_optimizer(self, folder: Path) -> None:
        state = load_file(folder / OPTIMIZER_FILE)
        self.done = int(state.pop("done"))
        self.optimizer.load_state_dict(state)

    def save(self, folder: Path) -> None:
        """All that training changes, for `restore` on a learner that was built the same way."""
        self.save_optimizer(folder)
        save_file(self.model.state_dict(), folder / WEIGHTS_FILE, {"version": FORMAT_VERSION})

    def restore(self, folder: Path) -> None:
        self.load_optimizer(folder)
        self.model.load_state_dict(load_file(folder / WEIGHTS_FILE))


class _Tally:
    """What a step's micro-batches and ranks add up to."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.tensor(0.0))
        self.loads: dict[Router, Tensor] = defaultdict(lambda: torch.tensor(0))
        self.histograms: dict[Router, Tensor] = defaultdict(lambda: torch.tensor(0))
        self.largest_logits: dict[MLA, Tensor] = {}

    def add(self, loss: Loss) -> None:
        for name, value in {"loss": loss.total, "count": loss.count, **loss.sums}.items():
            self.sums[name] = self.sums[name] + value.detach()
        for router, routing in loss.signals.routings.items():
            self.loads[router] = self.loads[router] + routing.loads
            if routing.histogram is not None:
                self.histograms[router] = self.histograms[router] + routing.histogram
        for mla, largest in loss.signals.largest_logits.items():
            self.largest_logits[mla] = largest.maximum(self.largest_logits.get(mla, largest))

    def reduce(self, mesh: Mesh) -> None:
        for value in (*self.sums.values(), *self.loads.values(), *self.histograms.values()):
            mesh.world.sum(value)
        for value in self.largest_logits.values():
            mesh.world.max(value)
