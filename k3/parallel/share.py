"""The part of a model that one rank holds."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from k3.config.parallel import ParallelConfig
from k3.errors import UserError
from k3.model import K3, Output
from k3.model.cache import Window
from k3.model.kda import KDA
from k3.model.mla import MLA
from k3.model.moe import LatentMoE, Quantization
from k3.parallel.experts import SpreadExperts
from k3.parallel.kcp import SplitKDA
from k3.parallel.mesh import Group, Mesh
from k3.parallel.ring import SplitMLA
from k3.records.batch import Batch

_FIRST_STAGE = ("embed_tokens", "vision_tower", "mm_projector")


class Elsewhere(nn.Module):
    """Takes the place of a module that another rank holds, so that no name changes."""


class Share(K3):
    """The layers of its stages, with its run of each layer's experts, under the usual names."""

    mesh: Mesh
    outline: K3
    """The whole model, on the meta device."""
    _stage: Callable[[Batch], Output] | None = None

    def forward(self, batch: Batch, window: Window | None = None) -> Output:
        if self._stage:
            return self._stage(batch)
        if self.mesh.pipeline.size > 1:
            raise RuntimeError("this rank holds some of the layers; use the learner's replica")
        return super().forward(batch, window)

    @contextmanager
    def running(self, stage: Callable[[Batch], Output]) -> Iterator[None]:
        self._stage = stage
        try:
            yield
        finally:
            self._stage = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def quantize(self, precision: Quantization) -> None:
        super().quantize(precision)
        self.outline.quantize(precision)

    def layers_of(self, stage: int) -> range:
        return self.mesh.config.layers_of(stage, self.config.layers)

    def stage_of(self, name: str) -> int:
        """The stage that a module or a tensor belongs to."""
        module, _, rest = name.partition(".")
        stages = range(self.mesh.config.stages)
        if module == "layers":
            return next(s for s in stages if int(rest.partition(".")[0]) in self.layers_of(s))
        return 0 if module in _FIRST_STAGE else stages[-1]

    def is_tied(self, name: str) -> bool:
        """The MTP layer reads embeddings, so the last stage has the table as well as the first."""
        return name.startswith("embed_tokens") and self.config.mtp and self.mesh.pipeline.size > 1

    @functools.cached_property
    def trained_from(self) -> int:
        """The first stage with anything to train."""
        names = (name for name, p in self.outline.named_parameters() if p.requires_grad)
        return min(map(self.stage_of, names))


def is_routed(name: str) -> bool:
    """Whether a tensor of the model's state has a row for each routed expert."""
    return ".experts." in name


def mesh_of(model: K3) -> Mesh:
    return model.mesh if isinstance(model, Share) else Mesh.of(ParallelConfig())


def outline_of(model: K3) -> K3:
    """The whole model, for its structure alone."""
    return model.outline if isinstance(model, Share) else model


def holders(model: K3, name: str) -> Group:
    """The ranks that hold the same values as this rank does, under this name."""
    if not isinstance(model, Share):
        return Group()
    if is_routed(name):
        return model.mesh.expert_replicas
    return model.mesh.ends if model.is_tied(name) else model.mesh.replicas


def own_experts(model: K3) -> range:
    return mesh_of(model).expert.share(model.config.moe.experts)


def cut(model: K3, mesh: Mesh) -> None:
    """Leaves this rank's share of a model that is still on the meta device. All of it, if alone."""
    if mesh.world.size == 1:
        return
    if objection := mesh.config.objection(model.config.layers, model.config.moe.experts):
        raise UserError(objection)
    if mesh.context.size > 1 and (model.config.attention or model.config.mla.rope_base):
        raise UserError("context parallelism knows neither model.attention nor model.mla.rope_base")
    vars(model).update(outline=copy.deepcopy(model), mesh=mesh)
    model.__class__ = Share
    assert isinstance(model, Share)

    pipeline = mesh.pipeline
    names = [name for name, _ in model.named_children() if name != "layers"]
    for name in (*names, *(f"layers.{index}" for index in range(model.config.layers))):
        tied_here = model.is_tied(name) and pipeline.rank == pipeline.size - 1
        if model.stage_of(name) % pipeline.size != pipeline.rank and not tied_here:
            model.set_submodule(name, Elsewhere())
    if mesh.expert.size > 1:
        for moe in [module for module in model.modules() if isinstance(module, LatentMoE)]:
            moe.experts = SpreadExperts.of(moe.experts, mesh.expert, own_experts(model))
    if mesh.context.size > 1:
        for module in model.modules():
            if isinstance(module, KDA | MLA):
                module.__class__ = SplitKDA if isinstance(module, KDA) else SplitMLA
                vars(module)["group"] = mesh.context
