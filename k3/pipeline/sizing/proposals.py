"""For each stage, the fastest mesh that fits: on the site's devices, or else on the fewest more."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, product
from operator import itemgetter
from typing import Any

from k3.config.compute import Compute, ParallelConfig, objections
from k3.config.site import STAGE_KINDS, Site, covers
from k3.pipeline.sizing.estimate import Device, StageEstimate, seconds
from k3.pipeline.sizing.k3 import K3Sizing
from k3.pipeline.sizing.memory import (
    MXFP4,
    Sizing,
    concurrent,
    learning,
    sampling,
    separate_samplers,
    uses_vllm,
    vllm_least,
)
from k3.pipeline.sizing.workload import Workload

NODE_GPUS, MOST_RANKS = 8, 2**16
NOMINAL_RATE = 1e15
"""Ranks meshes where the device's rate is not known, or not worth measuring."""
AS_GOOD = 1.05
"""The site's own mesh, or another stage's, is kept if it takes at most so many times as long."""
WORTH_IT, EXPOSED = 0.9, 0.2
"""Twice the devices must cut the device-hours to the first share, or if more than the second of a
step is exposed traffic, at all."""
SHORTLIST = 12
MICRO_BATCHES = (1, 2, 4, 8)
"""A rank's part of a micro-batch is tried at the site's size, divided by each of these."""
LEAST_TOKENS = 1024
"""Context parallelism leaves a rank no fewer of the longest sequence."""
PROMPT_TOKENS = 8192
"""Room beside the longest episode, where vLLM's context must grow."""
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


def propose(estimate: StageEstimate, names: Iterable[str] | None = None) -> dict[str, Compute]:
    """By stage. One that no mesh fits, or whose device's size is unknown, is left out.

    A stage that needs more devices than the site's doubles them again: if it trains all weights,
    while that saves device-hours, and else while it costs none and another stage needs as many.
    """
    model, searches, by_stage = estimate.model, dict[object, _Search](), dict[str, _Search]()
    for name in estimate.loads if names is None else names:
        load, site = estimate.loads[name], estimate.sites[name]
        load = replace(load, steps=1, sampled=-(-load.sampled // max(1, load.steps)))
        if (key := (load, site.model_dump_json())) not in searches:
            device = Device.of(site, load, estimate.peak_on(site) or NOMINAL_RATE)
            searches[key] = _Search(model, load, site.compute, device)
        if searches[key].smallest:
            by_stage[name] = searches[key]
    at_hand = max((search.size for search in by_stage.values()), default=0)
    chosen: dict[str, Compute] = {}
    for name, search in by_stage.items():
        best = search.grown(at_hand)
        alike = [own for other, own in chosen.items() if by_stage[other].compute == search.compute]
        chosen[name] = next((c for c in (search.compute, *alike) if search.rivals(c, best)), best)
    return chosen


class _Search:
    def __init__(self, model: Sizing, load: Workload, compute: Compute, device: Device) -> None:
        self.model, self.load, self.compute, self.device = model, load, compute, device
        self.best_of = cache(self._best_of)
        self.size = compute.parallel.ranks
        """The site's devices, doubled until a mesh fits. A CPU's ranks share one memory."""
        while not self.best_of(self.size) and compute.device != "cpu" and self.size < MOST_RANKS:
            self.size *= 2
        self.smallest = self.best_of(self.size)

    def grown(self, at_hand: int) -> Compute:
        best, size = self.smallest, self.size
        assert best
        trains_all, least = self.load.trains == "all", self._hours(best)
        while least and self.compute.parallel.ranks < size < (
            MOST_RANKS if trains_all else at_hand
        ):
            larger = self.best_of(size := 2 * size)
            limit = least * ((1 if self._waits(best) else WORTH_IT) if trains_all else AS_GOOD)
            if not larger or self._hours(larger) > limit:
                break
            best, least = larger, min(least, self._hours(larger))
        return best

    def rivals(self, compute: Compute, best: Compute) -> bool:
        """Whether it fits as it is, on no more devices than the best, and is about as fast."""
        mesh = compute.parallel
        if mesh.ranks > best.parallel.ranks or self.model.objection(mesh):
            return False
        if not self._learns(compute) or self._with_engine(compute) != compute:
            return False
        return self._seconds(compute) <= AS_GOOD * self._seconds(best)

    def _best_of(self, size: int) -> Compute | None:
        """Of the cheapest few that fit at their most frugal, every variant is tried."""
        each = 12 if self.load.trains == "all" else MXFP4
        if each * self.model.parameters["total"] > size * self.device.room:
            return None
        meshes = [mesh for mesh in self._meshes(size) if self._may_fit(mesh, glance=True)]
        meshes.sort(key=lambda mesh: self._hours(self._typical(mesh)))
        short = list(islice(filter(self._may_fit, meshes), SHORTLIST))
        options = [(self._hours(c), c) for mesh in short for c in self._variants(mesh)]
        best, least = None, math.inf
        for guess, compute in sorted(options, key=itemgetter(0)):
            if best and guess >= least:  # The simpler of two equally good ones came first.
                break
            found = self._learns(compute) and self._with_engine(compute)
            if found and (hours := self._hours(found)) < least:
                best, least = found, hours
        return best

    def _meshes(self, size: int) -> Iterator[ParallelConfig]:
        load, site = self.load, self.compute.parallel
        nodes = site.nodes * size // site.ranks if site.nodes > 1 else -(-size // NODE_GPUS)
        nodes = site.nodes if size == site.ranks else nodes
        on_a_node = size // nodes
        for axes in self.model.meshes(size, exactly=size == site.ranks or nodes == 1):
            ranks, context, pipeline = math.prod(axes.values()), axes["context"], axes["pipeline"]
            if ranks % on_a_node or context > max(1, load.longest // LEAST_TOKENS):
                continue
            if load.trains:
                tokens = min(load.longest, load.tokens) // context
                if tokens * self.model.pass_bytes(self.compute) > self.device.room:
                    continue
            elif context * pipeline > 1:
                continue
            plain = {"virtual_stages": 1, "recompute": False, "offload": False}
            splits_gradients = bool(load.trains) and ranks > pipeline
            zeros = [1, *[2] * splits_gradients, *[3] * (ranks > 1 == pipeline)]
            for zero in zeros:
                yield site.model_copy(
                    update=axes | plain | {"zero": zero, "nodes": ranks // on_a_node}
                )

    def _variants(self, mesh: ParallelConfig) -> Iterator[Compute]:
        stages = (1, 2, 3) if mesh.pipeline > 1 else (1,)
        for virtual, saving in product(stages, self._savings):
            own = mesh.model_copy(update={"virtual_stages": virtual} | saving)
            if not self.model.objection(own):
                yield from (self._on(own, tokens) for tokens in self._micro_batches(mesh))

    @cached_property
    def _savings(self) -> list[dict[str, bool]]:
        """Of activations, the most frugal last."""
        ways = [{}, {"recompute": True}, {"recompute": True, "offload": True}]
        offloads = self.compute.device != "cpu" and not self.model.objection(
            ParallelConfig(offload=True)
        )
        return ways[: 2 + offloads] if self.load.trains in ("all", "adapters") else ways[:1]

    def _micro_batches(self, mesh: ParallelConfig) -> list[int]:
        """Largest first. One that is shorter than a sequence bounds only the engine's passes."""
        each = self.compute.micro_batch_tokens // self.compute.parallel.context
        sizes = {max(1, each * mesh.context // divisor) for divisor in MICRO_BATCHES}
        useful = {tokens for tokens in sizes if tokens >= self.load.longest and self.load.trains}
        passes = {max(1, each // divisor) for divisor in MICRO_BATCHES}
        return sorted(useful | (passes if self.load.copies else {min(sizes)}), reverse=True)

    def _on(self, mesh: ParallelConfig, tokens: int) -> Compute:
        return self.compute.model_copy(update={"parallel": mesh, "micro_batch_tokens": tokens})

    def _typical(self, mesh: ParallelConfig) -> Compute:
        own = mesh.model_copy(update={"recompute": True})
        return self._on(own, self._micro_batches(mesh)[-1])

    def _may_fit(self, mesh: ParallelConfig, glance: bool = False) -> bool:
        """A glance takes in the first rank's training alone."""
        frugal = self._on(mesh.model_copy(update=self._savings[-1]), self._micro_batches(mesh)[-1])
        if glance:
            return self._learns(frugal, moments=2)
        single = _engine(frugal, name="builtin", prefix_cache_mb=0).model_copy(
            update={"max_sequences": 1}
        )
        samples = self._peak(single) <= self.device.room or (
            uses_vllm(self.load, frugal) and self._with_vllm(frugal) is not None
        )
        return samples and self._learns(frugal)

    def _seconds(self, compute: Compute) -> float:
        return seconds(self.model, self.load, compute, self.device)

    def _waits(self, compute: Compute) -> bool:
        step = self.model.step(self.load, compute, self.device.hardware, self.device.peak)
        return step.exposed > EXPOSED * step.total

    def _hours(self, compute: Compute) -> float:
        return compute.parallel.ranks * self._seconds(compute) / 3600

    def _learns(self, compute: Compute, moments: int | None = None) -> bool:
        each = learning(self.model, self.load, compute, self.device.room)
        return all(moment.total <= self.device.room for moment in islice(each, moments))

    def _peak(self, compute: Compute) -> int:
        moments = sampling(self.model, self.load, compute, self.device.room)
        return max((moment.total for moment in moments), default=0)

    def _with_engine(self, compute: Compute) -> Compute | None:
        """The site's vLLM, over more devices if need be, or else the built-in engine."""
        if uses_vllm(self.load, compute):
            if found := self._with_vllm(compute):
                return found
            if not self._learns(compute := _engine(compute, name="builtin")):
                return None
        while self._peak(compute) > self.device.room:
            if (sequences := concurrent(self.load, compute)) > 1:
                compute = compute.model_copy(update={"max_sequences": sequences * 3 // 4})
            elif compute.engine.prefix_cache_mb != 0:
                compute = _engine(compute, prefix_cache_mb=0)
            else:
                return None
        return compute

    def _with_vllm(self, compute: Compute) -> Compute | None:
        """Where the site's share of a device does not do, it takes all the memory that is left."""
        model, load, room, vllm = self.model, self.load, self.device.room, compute.engine.vllm
        if vllm.context <= load.longest:
            vllm = vllm.model_copy(update={"context": load.longest + PROMPT_TOKENS})
        separate, width = separate_samplers(load, compute), vllm.tensor_parallel
        while width <= max(vllm.tensor_parallel, NODE_GPUS if separate else compute.parallel.ranks):
            own = vllm.model_copy(update={"tensor_parallel": width})
            if isinstance(model, K3Sizing):
                own = own.model_copy(update={"expert_parallel": True} if width > NODE_GPUS else {})
                if objections(model.config, own):
                    return None
            trial, width = _engine(compute, vllm=own), 2 * width
            least = vllm_least(model, load, trial)
            if least > room or (not separate and own.objection(compute.parallel)):
                continue
            if least > own.gpu_memory * room or self._peak(trial) > room:
                whole = _engine(trial, vllm=own.model_copy(update={"gpu_memory": 1}))
                share = math.floor(100 * (2 - self._peak(whole) / room)) / 100
                trial = _engine(trial, vllm=own.model_copy(update={"gpu_memory": share}))
            if least <= trial.engine.vllm.gpu_memory * room and self._peak(trial) <= room:
                return trial
        return None


def _engine(compute: Compute, **keys: object) -> Compute:
    return compute.model_copy(update={"engine": compute.engine.model_copy(update=keys)})


# As text for a site's file.


def overrides(compute: Compute, site: Site) -> str:
    """The whole mesh, and whatever else differs from the site's."""

    def changed(new: Any, old: Any) -> Any:
        if not isinstance(new, dict):
            return new
        return {key: changed(value, old[key]) for key, value in new.items() if value != old[key]}

    keys = changed(compute.model_dump(mode="json"), site.compute.model_dump(mode="json"))
    mesh = compute.parallel.model_dump(include=MESH_KEYS) | keys.pop("parallel", {})
    keys = {"micro_batch_tokens": compute.micro_batch_tokens, "parallel": mesh} | keys
    return json.dumps(keys).replace('"', "")


def as_yaml(chosen: Mapping[str, Compute], site: Site, names: Collection[str]) -> str:
    """The site's `stages`. Of `names`, the recipe's, an entry covers only those of its mesh."""
    entries: dict[str, Compute] = {}
    for name, compute in chosen.items():
        words = name.split("-")
        shortest = next(
            entry
            for entry in ("-".join(words[:count]) for count in range(1, len(words) + 1))
            if entry == name
            or (
                any(covers(kind, entry) for kind in STAGE_KINDS)
                and all(chosen.get(other) == compute for other in names if covers(entry, other))
                and not any(covers(entry, other) and other != entry for other in site.stages)
            )
        )
        entries[shortest] = compute
    lines = (f"  {entry}: {overrides(c, site.at(entry))}\n" for entry, c in entries.items())
    return "stages:\n" + "".join(lines)
