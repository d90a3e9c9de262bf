"""The matrices of a `transformers` model: the role of each, and LoRA and QAT on them.

Roles follow from the modules' types and the library's naming habits, not from the architecture.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from k3.config.model import LoRAConfig, LoRATarget
from k3.errors import UserError
from k3.kernels.matmul import linear
from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.mx.reference import BLOCK
from k3.model.lora import Adapter
from k3.model.moe import Quantization

_MLP = re.compile(r"mlp|feed_?forward|ffn|moe|expert|\bfc\d\b", re.IGNORECASE)
_ROUTER = re.compile(r"\b(router|gate|shared_expert_gate)\b")


class Effective(nn.Module):
    """What the model computes with in a weight's place: with its adapter, and then rounded.

    As a parametrization it also reaches code that reads `module.weight` and never calls the module.
    """

    def __init__(self, transposed: bool) -> None:
        super().__init__()
        self.transposed, self.rounds = transposed, False
        self.adapter: Adapter | None = None
        self.held: Tensor | None = None

    def forward(self, weight: Tensor) -> Tensor:
        if self.held is not None:
            return self.held
        weight = self.merged(weight)
        if not self.rounds:
            return weight
        return round_mxfp4(weight.mT).mT.contiguous() if self.transposed else round_mxfp4(weight)

    def merged(self, weight: Tensor) -> Tensor:
        if self.adapter is None:
            return weight
        update = self.adapter.update()
        return weight + (update.mT if self.transposed else update)


class Projection(nn.Linear):
    """`nn.Linear` on k3's product. An adapter takes its thin path wherever nothing is rounded."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, input: Tensor) -> Tensor:
        x = input.reshape(-1, self.in_features)
        original, effective = _parts(self, "weight")
        if effective and effective.adapter and not effective.rounds and effective.held is None:
            y: Tensor = linear(x, original) + effective.adapter(x)
        else:
            y = linear(x, self.weight)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y.view(*input.shape[:-1], self.out_features)


def _parts(owner: Any, attribute: str) -> tuple[nn.Parameter, Effective | None]:
    if parametrize.is_parametrized(owner, attribute):
        chain = owner.parametrizations[attribute]
        return chain.original, chain[0]
    return getattr(owner, attribute), None


@dataclass(frozen=True)
class Matrix:
    """A projection's weight, or a stack with one for each routed expert."""

    name: str
    """In the plain model's state."""
    owner: nn.Module
    role: LoRATarget
    transposed: bool
    """Whether it is stored as [..., inputs, outputs]."""

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def original(self) -> nn.Parameter:
        return _parts(self.owner, self.attribute)[0]

    @property
    def effective(self) -> Effective | None:
        return _parts(self.owner, self.attribute)[1]

    @property
    def shape(self) -> torch.Size:
        """[..., outputs, inputs]"""
        return self.upright(self.original).shape

    def upright(self, weight: Tensor) -> Tensor:
        """Between the stored layout and [..., outputs, inputs], either way."""
        return weight.mT if self.transposed else weight

    def value(self) -> Tensor:
        """What the model computes with."""
        weight: Tensor = getattr(self.owner, self.attribute)
        return weight

    def parametrized(self) -> Effective:
        if effective := self.effective:
            return effective
        effective = Effective(self.transposed)
        parametrize.register_parametrization(self.owner, self.attribute, effective, unsafe=True)
        return effective


def decoder_layers(module: PreTrainedModel) -> nn.ModuleList:
    """The list of modules that holds the most weights."""
    lists = [m for m in module.get_decoder().modules() if isinstance(m, nn.ModuleList)]
    if not lists:
        raise UserError(f"k3 finds no list of layers in a model of type {module.config.model_type}")
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))


def find_matrices(module: PreTrainedModel) -> list[Matrix]:
    """Those of the decoder's layers, but for routers. `attention` is all that mixes tokens."""
    layers = decoder_layers(module)
    prefix = next(name for name, m in module.named_modules() if m is layers)
    return [matrix for i, layer in enumerate(layers) for matrix in _within(layer, f"{prefix}.{i}")]


def _within(layer: nn.Module, prefix: str) -> Iterator[Matrix]:
    for path, owner in layer.named_modules():
        parts = path.split(".")
        if isinstance(owner, nn.Linear | Conv1D):
            parent = layer.get_submodule(".".join(parts[:-1]))
            in_mlp = _MLP.search(path if parent is layer else f"{path} {type(parent).__name__}")
            if in_mlp and _ROUTER.search(path):
                continue
            role: LoRATarget = "experts" if "experts" in parts else "mlp" if in_mlp else "attention"
            yield Matrix(f"{prefix}.{path}.weight", owner, role, isinstance(owner, Conv1D))
        elif "experts" in parts:
            transposed = getattr(owner, "is_transposed", False)
            for name, weight in owner.named_parameters(recurse=False):
                if weight.dim() == 3:
                    yield Matrix(f"{prefix}.{path}.{name}", owner, "experts", transposed)


def quantizable(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The routed experts, or the MLPs where there are none."""
    experts = [matrix for matrix in matrices if matrix.role == "experts"]
    return experts or [matrix for matrix in matrices if matrix.role == "mlp"]


def check_quantization(matrices: Sequence[Matrix], precision: Quantization) -> None:
    if precision == Quantization():
        return
    if not (rounded := quantizable(matrices)):
        raise UserError("MXFP4 rounds experts or MLPs, and this model has neither")
    for matrix in rounded:
        if matrix.shape[-1] % BLOCK:
            raise UserError(
                f"MXFP4 needs inputs in multiples of {BLOCK}, "
                f"and {matrix.name} has {matrix.shape[-1]}"
            )
        if precision.activations and len(matrix.shape) == 3:
            raise UserError(
                f"qat.activations: the experts of {matrix.name} are fused, "
                "so only their weights can be rounded"
            )


def adaptable(matrices: Sequence[Matrix], config: LoRAConfig) -> list[Matrix]:
    if config.quantize_base:
        raise UserError("lora.quantize_base works only on K3; for this model leave it out")
    if not (targets := [matrix for matrix in matrices if matrix.role in config.targets]):
        raise UserError(f"lora.targets: the model has nothing among {', '.join(config.targets)}")
    return targets


def round_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return round_mxfp8(inputs[0]), *inputs[1:]


def parameter_counts(module: PreTrainedModel, matrices: Sequence[Matrix]) -> tuple[int, int]:
    """All, and those that a token uses: the head counts, the embedding table does not."""
    total = sum(weight.numel() for weight in module.parameters())
    text = module.config.get_text_config()
    idle = 0.0
    for matrix in matrices:
        if len(matrix.shape) == 3 and (top_k := getattr(text, "num_experts_per_tok", None)):
            idle += matrix.shape.numel() * (1 - top_k / matrix.shape[0])
    table = module.get_input_embeddings().get_parameter("weight")
    tied = table is module.get_output_embeddings().weight
    return total, total - round(idle) - table.numel() * (not tied)
