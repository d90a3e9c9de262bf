"""A rank's shard of a model, to train or to run. It is laid out on the meta device, then built.

All of a stage's ranks call these together.
"""

import gc
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from k3.checkpoint import hub
from k3.checkpoint.description import read_config, read_description
from k3.checkpoint.read import fill, meta_model, skeleton, stays_packed, worth_packing
from k3.checkpoint.write import describe
from k3.config.compute import Compute
from k3.config.model import LoRAConfig, ModelConfig
from k3.model import K3, CausalLM, Quantization
from k3.model.device import computes_in_bf16, prepare
from k3.model.initialize import allocate, initialize
from k3.model.k3 import is_routed, measure
from k3.model.layer import MTP
from k3.model.lora import Adapter, add_lora
from k3.model.moe import PackedStack
from k3.model.parallel import fsdp
from k3.model.parallel.mesh import Mesh
from k3.model.parallel.shard import (
    Shard,
    cut,
    freeze_in_bf16,
    keep_in_step,
    meta_model_of,
    own_experts,
    shard_layers,
)
from k3.seeds import derive

if TYPE_CHECKING:
    from k3.model.hf import TransformersLM

SMALL_MODEL = 2**24
"""Weights up to which a frozen K3 is whole on each rank, unless the site asks for ZeRO-3.

It then takes a tenth of what the runtime does, and its passes need no other rank.
"""


def fresh(config: ModelConfig, compute: Compute, seed: int) -> K3:
    with torch.device("meta"):
        model = K3(config)
    model = _build(model, compute)
    initialize(model, seed, own_experts(model).start)
    return model


def stored(
    folder: Path,
    compute: Compute,
    seed: int,
    *,
    qat: bool | Quantization | None = False,
    lora: LoRAConfig | None = None,
) -> CausalLM:
    """A model that was trained with QAT keeps it. `qat=True` rounds K3's activations too.

    With `lora`, on a site that computes in bf16, the layers' frozen matrices are kept in bf16.
    """
    is_published = hub.is_published(folder)
    if qat is True:
        qat = Quantization(weights=True, activations=not is_published)
    if is_published:
        return _published(folder, compute, seed, qat or None, lora)
    model = meta_model(folder, keep_packed=lora is not None and lora.quantize_base)
    if lora:
        add_lora(model, lora, seed)
    if qat:
        model.quantize(qat)
    if lora and computes_in_bf16(compute):
        freeze_in_bf16(model)
    model = _build(model, compute)
    fill(model, folder)
    if lora:
        _draw_adapters(model, lora, seed)
    return model


def frozen(folder: Path, compute: Compute, *, master: bool = True) -> CausalLM:
    """For inference, on the mesh `for_sampling`. Each rank may run passes of its own.

    Under ZeRO-3 in bf16 the layers are kept in bf16, and so must run under the site's `autocast`.
    Without `master`, a large K3 keeps only the MXFP4 of what QAT rounds, and cannot unround it.
    """
    compute = _for_sampling(compute, None if hub.is_published(folder) else read_config(folder))
    Mesh.of(compute.parallel).world.wait()
    gc.collect()  # A model that was let go, such as the last teacher, is in a cycle with its hooks.
    if hub.is_published(folder):
        return _open_published(folder, compute, None, None, trains=False).requires_grad_(False)
    packed = stays_packed(folder, or_rounded=not master)
    model = meta_model(folder, keep_packed=packed).requires_grad_(False)
    fill(model := _build(model, compute), folder)
    return model


def blank(folder: Path, compute: Compute, precision: Quantization) -> CausalLM:
    """On one device and from the folder's config alone, for `stream.load` to fill."""
    model: CausalLM
    if hub.is_published(folder):
        from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.

        model = published.blank(folder, prepare(compute))
    else:
        description = read_description(folder)
        model = skeleton(description, packed=precision.weights and worth_packing(description.model))
        allocate(model, prepare(compute))
    model.quantize(precision)
    return model.eval().requires_grad_(False)


def sampling_copy(model: Shard, compute: Compute) -> K3:
    """A shard on the mesh `for_sampling`, for `stream.load` to fill with this one's weights."""
    whole, precision = model.meta_model, model.precision
    is_packed = precision.weights and (
        any(isinstance(m, PackedStack) for m in whole.modules()) or worth_packing(whole.config)
    )
    copy = skeleton(describe(whole, packed=is_packed), packed=is_packed)
    copy.quantize(precision)
    return _build(copy.eval().requires_grad_(False), _for_sampling(compute, whole.config))


def _for_sampling(compute: Compute, shape: ModelConfig | None) -> Compute:
    mesh = compute.parallel.for_sampling
    splits = mesh.splits_weights and not compute.parallel.fsdp
    if splits and shape and measure(shape).total <= SMALL_MODEL:
        mesh = mesh.model_copy(update={"data": mesh.ranks, "expert": 1, "zero": 1})
    return compute.model_copy(update={"parallel": mesh})


def _published(
    folder: Path, compute: Compute, seed: int, qat: Quantization | None, lora: LoRAConfig | None
) -> CausalLM:
    model = _open_published(folder, compute, qat, lora, trains=True)
    model.draft = None  # It was made for the weights as they are now.
    if lora:
        add_lora(model, lora, seed)
    if qat:
        model.quantize(qat)
    if compute.parallel.recompute:
        model.recompute_layers()
    return model


def _open_published(
    folder: Path,
    compute: Compute,
    qat: Quantization | None,
    lora: LoRAConfig | None,
    *,
    trains: bool,
) -> "TransformersLM":
    from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.
    from k3.model.hf import Layout

    hub.require_data_parallel(compute.parallel)
    mesh, device = Mesh.of(compute.parallel), prepare(compute)
    has_qat = (qat or published.read_precision(folder)).weights
    # By way of bf16, some of the weights that QAT rounds would round to another level.
    on_grid = published.is_packed(folder) and (bool(lora) or not trains)
    bf16 = computes_in_bf16(compute) and (on_grid or not has_qat)
    if mesh.sharded or (lora and bf16):
        layout = Layout(bf16, bool(lora) or not trains, has_qat or not trains, lora)
        return published.load_by_layer(folder, mesh, device, layout)
    model = published.load(folder, device)
    model.mesh = mesh
    return model


def drafting(folder: Path, compute: Compute, seed: int) -> K3:
    """Only the MTP layer and its fusion train. A model that lacks them gets new ones."""
    model = meta_model(folder, keep_packed=stays_packed(folder))
    is_new = model.mtp is None
    if model.mtp is None:
        model.config = model.config.model_copy(update={"mtp": True})
        with torch.device("meta"):
            model.mtp = MTP(model.config)
        model.quantize(model.precision)
    if lacks_fusion := model.mtp.fuse is None:
        model.mtp.add_fusion()
    model.requires_grad_(False)
    model.mtp.requires_grad_(True)
    model = _build(model, compute)
    fill(model, folder)
    if isinstance(model.mtp, MTP):
        if is_new:
            initialize(model.mtp, seed, own_experts(model).start)
        if lacks_fusion:
            model.mtp.add_fusion()
    return model


def _build(model: K3, compute: Compute) -> K3:
    model, device = cut(model, Mesh.of(compute.parallel)), prepare(compute)
    if compute.parallel.fsdp:
        if bf16 := computes_in_bf16(compute):
            freeze_in_bf16(model)
        shard_layers(model, device, bf16)
    allocate(model, device)
    if compute.parallel.fsdp:
        fsdp.warm_up(model)
    keep_in_step(model)
    return model


def _draw_adapters(model: K3, config: LoRAConfig, seed: int) -> None:
    """As `add_lora` draws them for a whole model."""
    own = own_experts(model)
    for name, adapter in model.named_modules():
        if isinstance(adapter, Adapter):
            *stack, outputs, _ = meta_model_of(model).get_parameter(f"{name}.lora_b").shape
            shape = torch.Size([*stack, outputs, adapter.lora_a.shape[-1]])
            drawn = Adapter(shape, config, derive(seed, name.removesuffix(".adapter"))).state_dict()
            rows = slice(own.start, own.stop) if is_routed(name) else slice(None)
            adapter.load_state_dict({key: values[rows] for key, values in drawn.items()})
