"""One optimiser step, whatever the objective and the number of ranks."""

import gc
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from k3.checkpoint import state, stream
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.errors import Diverged
from k3.model import K3, CausalLM
from k3.model.balance import Balancer
from k3.model.device import autocast
from k3.model.k3 import is_routed
from k3.model.parallel.fsdp import is_sharded, local, own_rows
from k3.model.parallel.shard import (
    Shard,
    holders,
    meta_model_of,
    own_experts,
    save_memory,
)
from k3.model.size import Meter
from k3.records.batch import Batch, Example
from k3.train import loading
from k3.train.batching import Examples, summaries
from k3.train.muon import ShardedMuon, learning_rate
from k3.train.passes import Loss as Loss
from k3.train.passes import Objective as Objective
from k3.train.passes import run_passes


@dataclass(frozen=True)
class Auxiliary:
    """A second term of a step's loss: `weight` times its own mean, over examples of its own."""

    name: str
    objective: Objective
    """Its count is the sum of the examples' weights."""
    examples: Sequence[Example]
    weight: float


class Learner:
    """Ranks that share a model call each method together, with the same arguments."""

    def __init__(
        self,
        model: CausalLM,
        config: OptimizerConfig,
        steps: int,
        compute: Compute,
        balancer: Balancer | None = None,
    ) -> None:
        """`steps` is the schedule's length. Without a balancer the routers' biases stay frozen."""
        self.model, self.config, self.steps, self.compute = model, config, steps, compute
        self.mesh = model.mesh
        self.optimizer = ShardedMuon(model, config)
        self.meter = Meter(meta_model_of(model), compute, self.mesh.world.size)
        self.done = 0
        self._replica: K3 | None = None
        if isinstance(model, K3):
            save_memory(model, compute.parallel)
        model.balance_with(balancer)

    def step(
        self,
        objective: Objective,
        examples: Examples,
        auxiliary: Auxiliary | None = None,
        *,
        share_prefixes: bool = False,
    ) -> dict[str, float]:
        """Without any weighted token the schedule moves on and the weights do not."""
        started, lr = time.perf_counter(), learning_rate(self.config, self.done, self.steps)
        self.done += 1
        optimizer, metrics = self.optimizer, {"lr": lr}
        try:
            totals = run_passes(
                self.model,
                objective,
                examples,
                self.compute,
                optimizer.after_backward,
                share_prefixes=share_prefixes,
            )
            if not (count := float(totals.sums.pop("count", 0))):
                return metrics
            metrics |= {name: float(value) / count for name, value in totals.sums.items()}
            if auxiliary:
                metrics |= self._add_gradients(auxiliary, count)
            metrics["grad_norm"] = optimizer.gather_gradients(count)
            self._require_finite(gradient=metrics["grad_norm"], loss=metrics["loss"])
            with nullcontext() if self.model.device.type == "cpu" else autocast(self.compute):
                optimizer.step(lr)
        finally:
            optimizer.zero_grad()
        metrics |= self.model.after_step(totals, self.config.qk_clip)
        lengths = [summary.positions for summary in summaries(examples)]
        return metrics | self.meter.read(lengths, time.perf_counter() - started)

    def _add_gradients(self, term: Auxiliary, count: float) -> dict[str, float]:
        """`count` is what the step's gradients will be divided by."""
        own = sum(
            len(e.tokens) - 1 if e.weights is None else float(e.weights.sum())
            for e in term.examples
        )
        if not own:
            return {}
        scale = term.weight * count / own

        def scaled(model: CausalLM, batch: Batch) -> Loss:
            loss = term.objective(model, batch)
            return replace(loss, total=scale * loss.total, sums={term.name: loss.total})

        after_backward = self.optimizer.after_backward
        totals = run_passes(self.model, scaled, term.examples, self.compute, after_backward)
        return {term.name: float(totals.sums[term.name]) / own}

    def check_weights(self) -> None:
        """Before they are saved. A spoilt expert that no token chose shows in no loss."""
        own = [
            name
            for name, weight in self.model.changing_state().items()
            if not local(weight).isfinite().all()
        ]
        if spoilt := [name for names in self.mesh.world.gather(own) for name in names]:
            raise Diverged(f"step {self.done}: {spoilt[0]} is not finite, so it was not saved")

    def _require_finite(self, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(
                    f"step {self.done}: the {name} is {value}, so training has diverged; "
                    "lower this stage's optimizer.lr"
                )

    def replica(self) -> CausalLM:
        """The model as it is now, to sample from: one object, and a copy only of a pipeline."""
        if not isinstance(self.model, Shard) or not self.compute.samples_from_a_copy:
            return self.model
        self._replica = self._replica or loading.sampling_copy(self.model, self.compute)
        stream.load(self._replica, stream.tensors(self.model))
        return self._replica

    def for_engine(self) -> CausalLM:
        """vLLM takes its weights from any mesh, and the built-in engine may need a replica."""
        return self.model if self.compute.engine.name == "vllm" else self.replica()

    def drop_replica(self) -> None:
        """Frees that copy, once nothing else refers to it."""
        if self._replica:
            self.mesh.world.wait()
            self._replica = None
            gc.collect()  # It is in a cycle with its hooks.

    def save_optimizer(self, folder: Path) -> None:
        entries = (
            (name, key, self._in_model(name, self.optimizer.rows[name]).start, values)
            for name, key, values in self.optimizer.muon.state()
        )
        state.write(folder, "optimizer", entries, self.done, self.mesh.world)

    def load_optimizer(self, folder: Path) -> None:
        reader = self._reader(folder, "optimizer")
        self.done = reader.steps
        self.optimizer.muon.load_state(reader)

    def save(self, folder: Path) -> None:
        """This rank's part of all that training changes."""
        self.save_optimizer(folder)
        state.write(folder, "weights", self._own_weights(), self.done, self.mesh.world)

    def files(self, folder: Path) -> set[str]:
        """What `restore` will read besides the indexes, which are in the folder."""
        return {file for kind in state.KINDS for file in self._reader(folder, kind).files}

    def restore(self, folder: Path) -> None:
        """For a learner of the same model, on any number of ranks."""
        self.load_optimizer(folder)
        weights = self.model.changing_state()
        for name, _, values in self._reader(folder, "weights"):
            local(weights[name]).copy_(values)

    def _own_weights(self) -> Iterator[tuple[str, str, int, Tensor]]:
        for name, weight in self.model.changing_state().items():
            group = holders(self.model, name)
            if weight.requires_grad:
                rows = self.optimizer.rows.get(name)
            else:
                mine = is_sharded(weight) or zlib.crc32(name.encode()) % group.size == group.rank
                rows = own_rows(weight) if mine else None
            if rows:
                first, skipped = self._in_model(name, rows).start, own_rows(weight).start
                yield name, "weight", first, local(weight)[rows.start - skipped :][: len(rows)]

    def _reader(self, folder: Path, kind: state.Kind) -> state.StateReader:
        rows = self.optimizer.rows
        if kind == "weights":
            rows = {name: own_rows(weight) for name, weight in self.model.changing_state().items()}
        wanted = {name: self._in_model(name, own) for name, own in rows.items() if own}
        return state.StateReader(folder, kind, wanted)

    def _in_model(self, name: str, rows: range) -> range:
        """Rows of a tensor of this rank's experts, as rows of the whole model's."""
        model = self.model
        first = own_experts(model).start if isinstance(model, Shard) and is_routed(name) else 0
        return range(first + rows.start, first + rows.stop)
