"""One rank's shard of a model: its layers and experts, activation checkpointing."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from k3.config.compute import ParallelConfig
from k3.errors import UserError
from k3.model import K3, CausalLM, Output
from k3.model.attention import KDA, MLA
from k3.model.basic import take_parts
from k3.model.cache import Window
from k3.model.k3 import is_matrix, is_routed
from k3.model.layer import Depth, Layer, Signals
from k3.model.lora import Adapter
from k3.model.moe import LatentMoE, PackedStack, Quantization, Router
from k3.model.parallel import fsdp
from k3.model.parallel.context import SplitKDA, SplitMLA
from k3.model.parallel.experts import SpreadMoE
from k3.model.parallel.lockstep import Lockstep
from k3.model.parallel.mesh import Mesh, RankGroup
from k3.records.batch import Batch, offsets

M = TypeVar("M", bound=CausalLM)

_FIRST_STAGE = ("embed_tokens", "vision_tower", "mm_projector")


class Elsewhere(nn.Module):
    """Takes the place of a module that another rank holds, so that no name changes."""


class Shard(K3):
    """The layers of its stages, with its run of each layer's experts, under the usual names."""

    meta_model: K3
    """The whole model, on the meta device."""

    def __init__(self, whole: K3, mesh: Mesh) -> None:
        """To be built on the meta device, from a model that is there."""
        super().__init__(whole.config)
        take_parts(self, copy.deepcopy(whole))
        # Not registered: its weights are no part of this rank's.
        vars(self)["meta_model"] = whole
        self.mesh, self.precision = mesh, whole.precision
        self._stage: Callable[[Batch], Output] | None = None
        self.train(whole.training)

        pipeline = mesh.pipeline
        names = [name for name, _ in self.named_children() if name != "layers"]
        for name in (*names, *(f"layers.{index}" for index in range(self.config.layers))):
            tied_here = self.is_tied(name) and pipeline.rank == pipeline.size - 1
            if self.stage_of(name) % pipeline.size != pipeline.rank and not tied_here:
                self.set_submodule(name, Elsewhere())
        for name, module in list(self.named_modules()):
            if mesh.expert.size > 1 and isinstance(module, LatentMoE):
                self.set_submodule(name, SpreadMoE(module, mesh.expert))
            elif mesh.context.size > 1 and isinstance(module, KDA):
                self.set_submodule(name, SplitKDA(module, mesh.context))
            elif mesh.context.size > 1 and isinstance(module, MLA):
                self.set_submodule(name, SplitMLA(module, mesh.context))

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

    def quantize(self, precision: Quantization) -> None:
        super().quantize(precision)
        self.meta_model.quantize(precision)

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
        names = (name for name, p in self.meta_model.named_parameters() if p.requires_grad)
        return min(map(self.stage_of, names))


def meta_model_of(model: M) -> M | K3:
    """The whole model, for its structure alone."""
    return model.meta_model if isinstance(model, Shard) else model


def holders(model: CausalLM, name: str) -> RankGroup:
    """The ranks that hold the same values as this rank does, under this name."""
    if not isinstance(model, Shard):
        return model.mesh.replicas
    if is_routed(name):
        return model.mesh.expert_replicas
    return model.mesh.ends if model.is_tied(name) else model.mesh.replicas


def own_experts(model: K3) -> range:
    return model.mesh.expert.share(model.config.moe.experts)


def cut(model: K3, mesh: Mesh) -> K3:
    """This rank's shard of a model that is still on the meta device. All of it, if alone."""
    if mesh.world.size == 1:
        return model
    if objection := mesh.config.objection(model.config.layers, model.config.moe.experts):
        raise UserError(objection)
    if mesh.context.size > 1 and (model.config.attention or model.config.mla.rope_base):
        raise UserError("context parallelism knows neither model.attention nor model.mla.rope_base")
    with torch.device("meta"):
        return Shard(model, mesh)


def held_rows(model: CausalLM, name: str, weight: Tensor) -> range:
    """The rows of the whole model's tensor that are this rank's `local(weight)`."""
    first = own_experts(model).start if isinstance(model, K3) and is_routed(name) else 0
    rows = fsdp.own_rows(weight)
    return range(first + rows.start, first + rows.stop)


def freeze_in_bf16(model: K3) -> None:
    """The layers' frozen matrices keep no fp32 master. For a model on the meta device.

    What QAT rounds stays in fp32: by way of bf16, some weights would round to another level.
    """
    for name, weight in _matrices(model.layers).items():
        exact = is_routed(name) and model.precision.weights
        if weight.is_floating_point() and not (weight.requires_grad or exact):
            weight.data = weight.data.bfloat16()


def shard_layers(model: K3, device: torch.device, bf16: bool) -> None:
    """ZeRO-3, for a shard on the meta device. With `bf16` it gathers in bf16, but not for QAT."""
    mesh, units = model.mesh, []
    for stack in model.layers.modules():
        if isinstance(stack, PackedStack):  # FSDP2 shards no buffers.
            for name, codes in list(stack.named_buffers()):
                setattr(stack, name, nn.Parameter(codes, requires_grad=False))
    for layer in model.layers:
        experts = None
        if isinstance(layer, Layer) and layer.sparse and mesh.expert_replicas.size > 1:
            module, half = layer.block_sparse_moe.experts, bf16 and not model.precision.weights
            experts = fsdp.Unit(module, set(_matrices(module).values()), mesh.expert_replicas, half)
        dense = {weight for name, weight in _matrices(layer).items() if not is_routed(name)}
        units.append(fsdp.Unit(layer, dense, mesh.replicas, bf16, experts))
    fsdp.shard(model, units, device)
    fsdp.end_passes(model, model)


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    """But for those that are used in fp32 whatever the site's precision."""
    return {
        name: weight
        for path, owner in module.named_modules()
        if not isinstance(owner, Router | Adapter)
        for name, weight in owner.named_parameters(path, recurse=False)
        if is_matrix(name, weight)
    }


def keep_in_step(model: K3) -> None:
    """Lets each rank run passes of its own, if they need the others and no pipeline is between."""
    mesh, device = model.mesh, model.device
    if not mesh.sharded or mesh.pipeline.size > 1:
        return
    token = Batch(torch.zeros(1, dtype=torch.int64, device=device), offsets([1]))
    Lockstep(model, mesh.world, device, lambda: model(token))
    if (mtp := model.mtp) and mesh.expert.size > 1:
        depth = Depth((), torch.zeros(1, model.hidden_size, device=device))
        Lockstep(mtp, mesh.world, device, lambda: mtp(depth, token.cu_seqlens))


def save_memory(model: K3, config: ParallelConfig) -> None:
    """Activation checkpointing and offloading. Not of the MTP layer: a draft keeps its keys."""
    host = _Host() if config.offload else None
    for layer in model.layers:
        if not config.recompute and not config.offload:
            vars(layer).pop("forward", None)
        elif isinstance(layer, Layer):
            vars(layer)["forward"] = _Frugal(layer, config.recompute, host)


class _Frugal:
    def __init__(self, layer: Layer, recompute: bool, host: "_Host | None") -> None:
        self.layer, self.recompute, self.host = layer, recompute, host

    def __call__(self, depth: Depth, *others: Any) -> tuple[Depth, Signals]:
        def forward(running: Tensor, *blocks: Tensor) -> tuple[Depth, Signals]:
            return Layer.forward(self.layer, Depth(blocks, running), *others)

        inputs = (depth.running, *depth.blocks)
        if not torch.is_grad_enabled():
            return forward(*inputs)
        with self.host.keeping() if self.host else nullcontext():
            if not self.recompute:
                return forward(*inputs)
            # Ranks that stopped early, each at its own place, would miss each other's exchanges.
            result: tuple[Depth, Signals] = checkpoint(
                forward, *inputs, use_reentrant=False, preserve_rng_state=False, early_stop=False
            )
            return result


class _Host:
    """Unlike PyTorch's `save_on_cpu`, it copies no weight, and a block once for all its readers."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()

    def keeping(self) -> AbstractContextManager[None]:
        def pack(x: Tensor) -> tuple[Tensor, torch.device]:
            is_weight = isinstance(x if x._base is None else x._base, nn.Parameter)
            if is_weight or not x.is_floating_point():
                return x.detach(), x.device
            version, kept = self.copies.get(x, (None, None))
            if version != x._version:
                kept = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
                self.copies[x] = x._version, kept.copy_(x.detach(), non_blocking=True)
            return kept, x.device

        def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
            return packed[0].to(packed[1], non_blocking=True)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
