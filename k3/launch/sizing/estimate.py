"""A run's stages on a site: what each needs, and whether the site has it."""

from collections.abc import Collection
from dataclasses import dataclass

from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.launch.sizing.cost import Traffic, seconds, traffic
from k3.launch.sizing.device import capacity
from k3.launch.sizing.memory import Memory, least, memory
from k3.launch.sizing.proposal import as_yaml, propose
from k3.launch.sizing.shape import shape_of
from k3.launch.sizing.workload import Workload, workloads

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


class Estimate:
    def __init__(
        self,
        recipe: Recipe,
        model: ModelConfig,
        site: Site,
        stages: Collection[str],
        peak: float | None,
    ) -> None:
        """Without a device's `peak` rate there are no times."""
        self.shape, self.site, self._peak = shape_of(model), site, peak
        self._loads = {name: load for name, load in workloads(recipe).items() if name in stages}
        self._training = capacity(site, "training")
        self.objection = site.compute.parallel.objection(model.layers, model.moe.experts)
        self.needs = {} if self.objection else self.on(site.compute)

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
            if (room := self._capacity(load)) and least(self.shape, load, compute, room) > room
        ]

    def proposal(self) -> Compute | None:
        """A mesh for all stages but the hopeless ones."""
        hopeless = self.hopeless()
        loads = [load for name, load in self._loads.items() if load.trains and name not in hopeless]
        if not loads or self._training is None:
            return None
        return propose(self.shape, loads, self.site, self._training, self._peak or NOMINAL_RATE)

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

    def _capacity(self, load: Workload) -> int | None:
        return self._training if load.trains else capacity(self.site, "sampling")

    def _need(self, load: Workload, compute: Compute) -> Need:
        shape, peak = self.shape, self._peak
        return Need(
            devices=compute.parallel.ranks if load.trains else 1,
            memory=memory(shape, load, compute, self._capacity(load) or 0),
            capacity=self._capacity(load),
            traffic=traffic(shape, load, compute),
            seconds=seconds(shape, load, compute, self.site.hardware, peak) if peak else None,
        )


def in_units(number: float, units: tuple[str, ...] = (" B", " kB", " MB", " GB", " TB")) -> str:
    power = sum(number >= 1000**k for k in range(1, len(units)))
    return f"{number / 1000**power:.4g}{units[power]}"
