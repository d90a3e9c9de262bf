"""What a run's stages need, whether the site has it, and the fastest mesh that fits."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from k3.config.compute import Compute, ParallelConfig
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.pipeline.graph import workloads
from k3.pipeline.sizing.cost import Traffic, capacity, seconds, traffic
from k3.pipeline.sizing.memory import Memory, least, memory, moments
from k3.pipeline.sizing.published import PublishedSizing
from k3.pipeline.sizing.workload import Workload, shape_of

NODE_GPUS = 8
MOST_RANKS = 2**16
MICRO_BATCHES = (1, 4, 16)
"""A rank's part of a micro-batch is tried at the site's size, divided by each of these."""
MESH_KEYS = {
    "data",
    "expert",
    "context",
    "pipeline",
    "virtual_stages",
    "zero",
    "recompute",
    "nodes",
}


class K3Sizing:
    """K3's counterpart of `PublishedSizing`. Its parts can be spread along every axis."""

    def __init__(self, config: ModelConfig) -> None:
        self.shape = shape = shape_of(config)
        size = shape.size
        self.parameters = {key: getattr(size, key) for key in ("total", "active", "mtp", "vision")}
        self.flops_per_token = size.flops_per_token
        self.memory, self.least = partial(memory, shape), partial(least, shape)
        self.traffic, self.seconds = partial(traffic, shape), partial(seconds, shape)

    def objection(self, parallel: ParallelConfig) -> str | None:
        return parallel.objection(self.shape.config.layers, self.shape.config.moe.experts)

    def fits(self, load: Workload, compute: Compute, room: int) -> bool:
        return all(moment.total <= room for moment in moments(self.shape, load, compute, room))

    def meshes(self, ranks: int) -> Iterator[dict[str, int]]:
        config, divisors = self.shape.config, [n for n in range(1, ranks + 1) if ranks % n == 0]
        for pipeline, context, expert in product(divisors, repeat=3):
            data, left = divmod(ranks, pipeline * context * expert)
            if left or pipeline > config.layers or config.moe.experts % expert:
                continue
            axes = {"data": data, "expert": expert, "context": context, "pipeline": pipeline}
            for stages in (1, 2) if 1 < pipeline <= config.layers // 2 else (1,):
                yield axes | {"virtual_stages": stages}


Sizing = K3Sizing | PublishedSizing


def propose(
    model: Sizing, loads: Collection[Workload], site: Site, capacity: int, peak: float
) -> Compute | None:
    """The fastest mesh that fits: on the site's devices if one does, and else on the fewest more.

    A CPU's ranks share one memory, so more of them are never proposed.
    """

    def fits(compute: Compute) -> bool:
        return all(model.fits(load, compute, capacity) for load in hardest_first)

    def time(compute: Compute) -> float:
        return sum(model.seconds(load, compute, site.hardware, peak) for load in loads)

    hardest_first = sorted(set(loads), key=lambda load: (-load.copies, -load.longest))
    for ranks, nodes in _sizes(site.compute):
        fitting = filter(fits, _layouts(model, site.compute, ranks, nodes))
        if best := min(fitting, key=time, default=None):
            return best
    return None


def as_yaml(compute: Compute) -> str:
    """The proposal as a line for the site's file."""
    mesh = compute.parallel.model_dump(include=MESH_KEYS)
    settings = {"micro_batch_tokens": compute.micro_batch_tokens, "parallel": mesh}
    return "compute: " + json.dumps(settings).replace('"', "")


def _sizes(compute: Compute) -> Iterator[tuple[int, int]]:
    ranks, nodes = compute.parallel.ranks, compute.parallel.nodes
    yield ranks, nodes
    while compute.device != "cpu" and 2 * ranks <= MOST_RANKS:
        ranks *= 2
        nodes *= 2 if nodes > 1 or ranks > NODE_GPUS else 1
        yield ranks, nodes


def _layouts(model: Sizing, compute: Compute, ranks: int, nodes: int) -> Iterator[Compute]:
    """The simpler of two equally fast ones comes first."""
    kept = compute.parallel.model_dump(exclude=MESH_KEYS) | {"nodes": nodes}
    per_rank = compute.micro_batch_tokens // compute.parallel.context
    for mesh in model.meshes(ranks):
        zeros = (1, 2) if ranks > mesh.get("pipeline", 1) else (1,)
        for zero, recompute in product(zeros, (False, True)):
            parallel = ParallelConfig(**kept | mesh | {"zero": zero, "recompute": recompute})
            for divisor in MICRO_BATCHES:
                tokens = max(1, per_rank * parallel.context // divisor)
                yield compute.model_copy(
                    update={"parallel": parallel, "micro_batch_tokens": tokens}
                )


NOMINAL_RATE = 1e15
"""Ranks meshes where the device's rate is not known, or not worth measuring."""


@dataclass(frozen=True)
class Need:
    devices: int
    memory: Memory
    capacity: int | None
    traffic: Traffic
    seconds: float | None

    @property
    def fits(self) -> bool | None:
        return None if self.capacity is None else self.memory.total <= self.capacity


class StageEstimate:
    def __init__(
        self,
        recipe: Recipe,
        model: ModelConfig | Path,
        site: Site,
        stages: Collection[str],
        peak: float | None,
    ) -> None:
        """`model` is K3's shape or a `transformers` folder. Without a `peak` rate, no times."""
        self.model: Sizing = PublishedSizing(model) if isinstance(model, Path) else K3Sizing(model)
        self.site, self._peak = site, peak
        self._loads = {name: load for name, load in workloads(recipe).items() if name in stages}
        self._training = capacity(site, "training")
        own = {name: site.at(name) for name in self._loads}
        objections = (self.model.objection(at.compute.parallel) for at in own.values())
        self.objection = next(filter(None, objections), None)
        loads = {} if self.objection else self._loads
        self.needs = {name: self._need(load, own[name].compute) for name, load in loads.items()}

    def on(self, compute: Compute) -> dict[str, Need]:
        return {name: self._need(load, compute) for name, load in self._loads.items()}

    def misfit(self) -> str | None:
        """Why the run cannot go ahead on the site as it is."""
        if self.objection and any(load.trains for load in self._loads.values()):
            return self.objection
        over = {name: need for name, need in self.needs.items() if need.fits is False}
        if not over:
            return None
        name, need = next(iter(over.items()))
        more = f" (and {len(over) - 1} later stages do not fit either)" if len(over) > 1 else ""
        return (
            f"{name} needs {in_units(need.memory.total)} on each device, "
            f"which has {in_units(need.capacity or 0)}{more}"
        )

    def hopeless(self) -> list[str]:
        """The stages that hold more whole models on one device than it has room for."""
        compute = self.site.compute
        return [
            name
            for name, load in self._loads.items()
            if (room := self._capacity(load)) and self.model.least(load, compute, room) > room
        ]

    def proposal(self) -> Compute | None:
        """A mesh for all stages but the hopeless ones."""
        hopeless = self.hopeless()
        loads = [load for name, load in self._loads.items() if load.trains and name not in hopeless]
        if not loads or self._training is None:
            return None
        return propose(self.model, loads, self.site, self._training, self._peak or NOMINAL_RATE)

    def advice(self, proposal: Compute | None) -> str:
        parts = []
        if hopeless := self.hopeless():
            parts.append(
                f"no mesh helps {hopeless[0]}, which holds whole models on one device, "
                "so stop before it with --until"
            )
        if proposal:
            others = "the other stages fit" if hopeless else "it fits"
            ranks = proposal.parallel.ranks
            devices = "one device" if ranks == 1 else f"{ranks:,} devices"
            parts.append(f"{others} on {devices} with `{as_yaml(proposal)}`")
        return "; ".join(parts) or "no mesh was found that fits"

    def _capacity(self, load: Workload, compute: Compute | None = None) -> int | None:
        site = self.site.model_copy(update={"compute": compute or self.site.compute})
        return capacity(site, "training" if load.trains else "sampling")

    def _need(self, load: Workload, compute: Compute) -> Need:
        model, peak = self.model, self._peak
        return Need(
            devices=compute.parallel.ranks if load.trains else 1,
            memory=model.memory(load, compute, self._capacity(load, compute) or 0),
            capacity=self._capacity(load, compute),
            traffic=model.traffic(load, compute),
            seconds=model.seconds(load, compute, self.site.hardware, peak) if peak else None,
        )


def in_units(number: float, units: tuple[str, ...] = (" B", " kB", " MB", " GB", " TB")) -> str:
    power = sum(number >= 1000**k for k in range(1, len(units)))
    return f"{number / 1000**power:.4g}{units[power]}"
