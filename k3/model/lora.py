"""LoRA and QLoRA: train W + (alpha / rank) · B A, with W frozen.

Under QAT a routed expert computes with the MXFP4 rounding of that sum, not with a rounded W plus an
exact B A. That makes the experts that are sampled, trained, merged and packed equal bit for bit.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from k3.config.model import LoRAConfig, LoRATarget
from k3.errors import UserError
from k3.kernels.matmul import linear
from k3.kernels.mx import round_mxfp4
from k3.model.basic import Linear
from k3.model.causal import CausalLM
from k3.model.moe import PackedStack, StackedLinear, pack_experts, pieces, piecewise_linear
from k3.model.mx import unpack_mxfp4
from k3.model.parallel.fsdp import local, own_rows
from k3.seeds import derive

OWNERS: dict[str, LoRATarget] = {
    "self_attn": "attention",
    "mlp": "mlp",
    "shared_experts": "mlp",
    "block_sparse_moe": "mlp",
    "experts": "experts",
}
"""The target that a projection belongs to, by the name of the module that holds it."""


class Adapter(nn.Module):
    def __init__(self, shape: torch.Size, config: LoRAConfig, seed: int) -> None:
        """shape: [..., out, in]. B starts at zero, so the model starts as it was."""
        super().__init__()
        *stack, outputs, inputs = shape
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(*stack, config.rank, inputs, generator=generator)
        self.lora_a = nn.Parameter(noise / math.sqrt(3 * inputs))
        self.lora_b = nn.Parameter(torch.zeros(*stack, outputs, config.rank))
        self.scale = config.alpha / config.rank

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.scale * linear(x, self.lora_a), self.lora_b)

    def update(self, piece: slice = slice(None)) -> Tensor:
        # In fp32 even under autocast, or training and merging would round differently.
        with torch.autocast(self.lora_a.device.type, enabled=False):
            return self.lora_b[piece] @ (self.scale * self.lora_a[piece])


class AdaptedLinear(Linear):
    def __init__(self, base: Linear, adapter: Adapter) -> None:
        super().__init__(0, 0)
        self.weight, self.adapter = base.weight, adapter

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x) + self.adapter(x)
        return y

    def matrix(self) -> Tensor:
        return self.weight + self.adapter.update()

    def scale_rows(self, factors: Tensor) -> None:
        super().scale_rows(factors)
        self.adapter.lora_b.data *= factors[:, None]

    def merged(self) -> nn.Module:
        return _holding(Linear(0, 0), self.matrix())


class AdaptedStack(StackedLinear):
    def __init__(self, base: StackedLinear, adapter: Adapter) -> None:
        super().__init__(0, 0, 0)
        self.weight, self.adapter = base.weight, adapter

    def matrices(self) -> Tensor:
        total = self.weight + self.adapter.update()
        return round_mxfp4(total) if self.rounds else total

    def merged(self) -> nn.Module:
        return _holding(StackedLinear(0, 0, 0), self.weight + self.adapter.update())


class AdaptedPackedStack(nn.Module):
    def __init__(self, base: PackedStack, adapter: Adapter) -> None:
        super().__init__()
        self.base, self.adapter = base, adapter
        self.rounds = False

    def matrices(self, piece: slice) -> Tensor:
        total = self.base.unpack(piece) + self.adapter.update(piece)
        return round_mxfp4(total) if self.rounds else total

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return piecewise_linear(x, offsets, self.base.shape, self.matrices)

    def merged(self) -> nn.Module:
        if self.rounds:
            self.base.store(self.matrices)
            return self.base
        weight = torch.cat([self.matrices(piece) for piece in pieces(self.base.shape)])
        return _holding(StackedLinear(0, 0, 0), weight)


def add_lora(model: CausalLM, config: LoRAConfig, seed: int) -> None:
    """Freezes the model and gives adapters to the targets, in every layer and in an MTP layer."""
    if any(_adapted(model)):
        raise ValueError("the model has adapters already")
    model.add_adapters(config, seed)


@torch.no_grad()
def merge_lora(model: CausalLM) -> None:
    """Adds the adapters to their weights and thaws the model.

    Packed experts stay packed, and so frozen, wherever that loses nothing: under QAT, or if they
    had no adapters.
    """
    model.merge_adapters()
    model.requires_grad_(True)


def adapt_modules(model: CausalLM, config: LoRAConfig, seed: int) -> None:
    """For a model that is made of k3's own modules."""
    if config.quantize_base:
        pack_experts(model)
    model.requires_grad_(False)

    def adapter(name: str, shape: torch.Size) -> Adapter:
        return Adapter(shape, config, derive(seed, name)).to(model.device)

    for name, module in list(model.named_modules()):
        owner = name.rpartition(".")[0].rpartition(".")[2]
        if OWNERS.get(owner) not in config.targets:
            continue
        if isinstance(module, Linear):
            model.set_submodule(name, AdaptedLinear(module, adapter(name, module.weight.shape)))
        elif isinstance(module, StackedLinear):
            model.set_submodule(name, AdaptedStack(module, adapter(name, module.weight.shape)))
        elif isinstance(module, PackedStack):
            model.set_submodule(name, AdaptedPackedStack(module, adapter(name, module.shape)))
    if not any(_adapted(model)):
        raise UserError(f"lora.targets: the model has nothing among {', '.join(config.targets)}")
    model.quantize(model.precision)


def merge_modules(model: CausalLM) -> None:
    for name in list(_adapted(model)):
        module = model.get_submodule(name)
        assert isinstance(module, AdaptedLinear | AdaptedStack | AdaptedPackedStack)
        model.set_submodule(name, module.merged())
    model.quantize(model.precision)


@torch.no_grad()
def merged_experts(stack: nn.Module, experts: range) -> Iterator[dict[str, Tensor]]:
    """The state that `merge_modules` would leave, for each of these experts of this rank's."""
    adapter = getattr(stack, "adapter", None)
    base = stack.base if isinstance(stack, AdaptedPackedStack) else stack
    own = {name: t for name, t in base.state_dict().items() if not name.startswith("adapter.")}
    for expert in experts:
        state = {name: local(t)[expert - own_rows(t).start] for name, t in own.items()}
        if adapter:
            weight = state["weight"] if "weight" in state else unpack_mxfp4(*state.values())
            total = weight + adapter.update(slice(expert, expert + 1))[0]
            state = {"weight": round_mxfp4(total) if base is not stack and stack.rounds else total}
        yield state


def _adapted(model: CausalLM) -> Iterator[str]:
    for name, module in model.named_modules():
        if isinstance(module, Adapter):
            yield name.rpartition(".")[0]


def _holding(module: Linear | StackedLinear, weight: Tensor) -> nn.Module:
    module.weight = nn.Parameter(weight)
    return module
