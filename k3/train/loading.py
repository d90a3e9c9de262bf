"""Models that are ready to train. A K3 is laid out on the meta device, and only then built."""

from pathlib import Path

import torch

from k3.checkpoint import hub
from k3.checkpoint.read import fill, meta_model, stays_packed
from k3.config.compute import Compute
from k3.config.model import LoRAConfig, ModelConfig
from k3.model import K3, CausalLM, Quantization
from k3.model.device import prepare
from k3.model.initialize import allocate, initialize
from k3.model.k3 import is_routed
from k3.model.layer import MTP
from k3.model.lora import Adapter, add_lora
from k3.model.parallel.mesh import Mesh
from k3.model.parallel.shard import cut, meta_model_of, own_experts
from k3.seeds import derive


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
    """A model that was trained with QAT keeps it. `qat=True` rounds K3's activations too."""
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
    model = _build(model, compute)
    fill(model, folder)
    if lora:
        _draw_adapters(model, lora, seed)
    return model


def _published(
    folder: Path, compute: Compute, seed: int, qat: Quantization | None, lora: LoRAConfig | None
) -> CausalLM:
    from k3.checkpoint import published  # Late, since `transformers` takes seconds to import.

    hub.require_data_parallel(compute.parallel)
    model = published.load(folder, prepare(compute))
    model.mesh = Mesh.of(compute.parallel)
    model.draft = None  # It was made for the weights as they are now.
    if lora:
        add_lora(model, lora, seed)
    if qat:
        model.quantize(qat)
    if compute.parallel.recompute:
        model.recompute_layers()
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
    model = cut(model, Mesh.of(compute.parallel))
    allocate(model, prepare(compute))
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
