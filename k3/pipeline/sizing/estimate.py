"""What a run's stages need, and whether the site has it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.site import Hardware, Site
from k3.pipeline.graph import stages, workloads
from k3.pipeline.sizing.cost import StepTime, Traffic, capacity
from k3.pipeline.sizing.k3 import K3Sizing
from k3.pipeline.sizing.memory import (
    Memory,
    Sizing,
    concurrent,
    for_sampling,
    memory,
    separate_samplers,
    uses_vllm,
    vllm_least,
)
from k3.pipeline.sizing.published import PublishedSizing
from k3.pipeline.sizing.workload import Workload

CPU_SHARES = {"training_share": 0.7, "sampling_share": 0.4}
"""In place of the defaults, which are a GPU's. A CPU's peak is that of k3's own products."""


@dataclass(frozen=True)
class Start:
    """The model that a run starts from."""

    shape: ModelConfig | Path
    """K3's, or a `transformers` folder."""
    packed: bool = False
    """Whether it is stored as MXFP4."""


@dataclass(frozen=True)
class Device:
    hardware: Hardware
    peak: float
    """In FLOP/s."""
    room: int
    """In bytes; 0 if it is not known."""

    @classmethod
    def of(cls, site: Site, load: Workload, peak: float) -> Self:
        given, on_cpu = site.hardware.model_fields_set, site.compute.device == "cpu"
        shares = {key: share for key, share in CPU_SHARES.items() if on_cpu and key not in given}
        room = capacity(site, "training" if load.trains else "sampling")
        return cls(site.hardware.model_copy(update=shares), peak, room or 0)


@dataclass(frozen=True)
class Need:
    devices: int
    memory: Memory
    capacity: int | None
    traffic: Traffic
    step: StepTime | None
    seconds: float | None
    objection: str | None = None
    """Why the stage cannot run so, whatever its total."""

    @property
    def fits(self) -> bool | None:
        if self.objection:
            return False
        return None if self.capacity is None else self.memory.total <= self.capacity


def need(model: Sizing, load: Workload, site: Site, peak: float | None) -> Need:
    """On a site as the stage sees it. Without a `peak` rate, no times."""
    compute, device = site.compute, Device.of(site, load, peak or 0)
    mesh, room = compute.parallel, device.room
    if objection := model.objection(mesh if load.trains else mesh.for_sampling):
        return Need(mesh.ranks, Memory(), room or None, Traffic(), None, None, objection)
    return Need(
        devices=mesh.ranks + separate_samplers(load, compute) * compute.sampler_devices,
        memory=memory(model, load, compute, room),
        capacity=room or None,
        traffic=model.traffic(load, compute),
        step=model.step(load, compute, device.hardware, peak) if peak and load.trains else None,
        seconds=seconds(model, load, compute, device) if peak else None,
        objection=_vllm_objection(model, load, compute, room),
    )


def seconds(model: Sizing, load: Workload, compute: Compute, device: Device) -> float:
    """A whole stage's."""
    training = 0.0
    if load.trains:
        training = load.steps * model.step(load, compute, device.hardware, device.peak).total
    sampling = _sampling_seconds(model, load, compute, device) if load.sampled else 0
    overlaps = separate_samplers(load, compute) and load.stale
    return max(training, sampling) if overlaps else training + sampling


def _sampling_seconds(model: Sizing, load: Workload, compute: Compute, device: Device) -> float:
    """The tokens' FLOPs, and for each decoding pass the weights that it reads and gathers."""
    hardware, on_vllm = device.hardware, uses_vllm(load, compute)
    width = compute.engine.vllm.tensor_parallel if on_vllm else 1
    engines = max(1, compute.parallel.ranks // width)
    if samplers := separate_samplers(load, compute):
        engines, compute = samplers, compute.alone
    if on_vllm:
        spare = compute.engine.vllm.gpu_memory * device.room - vllm_least(model, load, compute)
        cached = 1 + max(0, spare) // model.vllm_cache(load.longest, width)
        at_once = min(cached, width * compute.max_sequences)
        read, fetched = model.vllm_bytes(load) // width, 0
    else:
        frozen = not load.trains or compute.samples_from_a_copy or samplers > 0
        weights = model.weights(load, for_sampling(compute), frozen=frozen)
        at_once, fetched = concurrent(load, compute), weights.fetched
        read = max(weights.cast, weights.kept // 2) + fetched
    link = (
        hardware.network_gb_per_second
        if compute.parallel.nodes > 1
        else hardware.link_gb_per_second
    )
    each = fetched / link + read / hardware.memory_gb_per_second * (compute.device != "cpu")
    passes = load.sampled / min(load.sequences, engines * at_once)
    flops = load.sampled * model.flops_per_token(load.longest) / 3
    busy = width * min(engines, load.sequences)
    return flops / (busy * device.peak * hardware.sampling_share) + passes * each / 1e9


def _vllm_objection(model: Sizing, load: Workload, compute: Compute, room: int) -> str | None:
    if not (room and uses_vllm(load, compute)) or compute.device == "cpu":
        return None
    least, share = vllm_least(model, load, compute), compute.engine.vllm.gpu_memory * room
    if least <= share:
        return None
    return (
        f"vLLM needs {in_units(least)} on each of its devices, "
        f"and compute.engine.vllm.gpu_memory gives it {in_units(share)}"
    )


class StageEstimate:
    def __init__(
        self, recipe: Recipe, start: Start, site: Site, names: Collection[str], peak: float | None
    ) -> None:
        shape = start.shape
        self.model: Sizing = PublishedSizing(shape) if isinstance(shape, Path) else K3Sizing(shape)
        graph, self.site, self.peak = stages(recipe), site, peak
        self.loads = {n: load for n, load in _stored_as(recipe, start).items() if n in names}
        self.sites = {name: site.at(name, graph[name].spec.container) for name in self.loads}
        self.needs = {
            name: need(self.model, load, self.sites[name], self.peak_on(self.sites[name]))
            for name, load in self.loads.items()
        }

    def peak_on(self, site: Site) -> float | None:
        """A CPU's ranks share its cores, unless the site gives each its own."""
        own, usual = site.compute, self.site.compute
        if not self.peak or own.device != "cpu" or own.threads or site.hardware.tflops:
            return self.peak
        return self.peak * _on_a_node(usual) / _on_a_node(own)

    def misfits(self) -> list[str]:
        return [name for name, own in self.needs.items() if own.fits is False]

    def misfit(self) -> str | None:
        """Why the run cannot go ahead on the site as it is."""
        if not (over := self.misfits()):
            return None
        own = self.needs[over[0]]
        more = f" (and {len(over) - 1} later stages do not fit either)" if len(over) > 1 else ""
        if own.objection:
            return f"in {over[0]}, {own.objection}{more}"
        return (
            f"{over[0]} needs {in_units(own.memory.total)} on each device, "
            f"which has {in_units(own.capacity or 0)}{more}"
        )


def _on_a_node(compute: Compute) -> int:
    return compute.parallel.ranks // compute.parallel.nodes


def _stored_as(recipe: Recipe, start: Start) -> dict[str, Workload]:
    """The workloads, each knowing whether the models that it reads are stored as MXFP4."""
    loads, packed = workloads(recipe), dict[str, bool]()
    for name, stage in stages(recipe).items():
        read = [packed[parent] for parent in stage.parents.values() if parent in packed]
        is_packed = all(read) if read else start.packed
        if load := loads.get(name):
            loads[name] = replace(load, packed=is_packed)
            if load.lora:  # Adapters move experts off MXFP4's grid, unless QAT rounds the sum.
                on_grid = load.qat or "experts" not in load.lora.targets
                is_packed = load.lora.quantize_base and on_grid
            elif load.trains != "draft":
                is_packed = name == "quantize"
        if stage.spec.makes == "model":
            packed[name] = is_packed
    return loads


def in_units(number: float, units: tuple[str, ...] = (" B", " kB", " MB", " GB", " TB")) -> str:
    power = sum(number >= 1000**k for k in range(1, len(units)))
    return f"{number / 1000**power:.4g}{units[power]}"
