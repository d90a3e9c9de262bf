"""Stable LatentMoE: y = Σ E_s(x) + W_up · RMSNorm(Σ p_i · E_i(W_down x))."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from k3.config.model import MoEConfig
from k3.kernels.matmul import grouped_linear
from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.pairs import gather, sort_pairs, spread
from k3.model.basic import MLP, Caps, Linear, RMSNorm, glu
from k3.model.router import Router, Routing


@dataclass(frozen=True)
class Quantization:
    """What the routed experts round: their weights to MXFP4, their inputs to MXFP8."""

    weights: bool = False
    activations: bool = False


class StackedLinear(nn.Module):
    """One matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))
        self.rounds = False
        self.held: Tensor | None = None
        """The result of `matrices`, while the weights are known not to change."""

    def matrices(self) -> Tensor:
        return round_mxfp4(self.weight) if self.rounds else self.weight

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return grouped_linear(x, self.matrices() if self.held is None else self.held, offsets)


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int, caps: Caps) -> None:
        super().__init__()
        self.w1 = StackedLinear(count, width, hidden)
        self.w3 = StackedLinear(count, width, hidden)
        self.w2 = StackedLinear(count, hidden, width)
        self.caps = caps
        self.rounds_inputs = False

    def quantize(self, quantization: Quantization) -> None:
        self.rounds_inputs = quantization.activations
        for stack in (self.w1, self.w3, self.w2):
            stack.rounds = quantization.weights

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """x: [pairs, width], in which expert `e` has the rows `offsets[e]:offsets[e + 1]`."""
        x = round_mxfp8(x) if self.rounds_inputs else x
        hidden = glu(self.w1(x, offsets), self.w3(x, offsets), self.caps)
        y: Tensor = self.w2(round_mxfp8(hidden) if self.rounds_inputs else hidden, offsets)
        return y


class LatentMoE(nn.Module):
    def __init__(self, width: int, config: MoEConfig, caps: Caps, eps: float) -> None:
        super().__init__()
        self.gate = Router(width, config)
        self.experts = Experts(config.experts, config.latent or width, config.hidden, caps)
        latent = config.latent
        self.routed_expert_down_proj = Linear(width, latent) if latent else nn.Identity()
        self.routed_expert_norm = (
            RMSNorm(latent, eps) if latent and config.latent_norm else nn.Identity()
        )
        self.routed_expert_up_proj = Linear(latent, width) if latent else nn.Identity()
        self.shared_experts = (
            MLP(width, config.shared * config.hidden, caps) if config.shared else None
        )

    def forward(self, x: Tensor, replay: Tensor | None = None) -> tuple[Tensor, Routing]:
        """x: [tokens, width]; replay: [tokens, chosen], experts to use whatever the scores."""
        routing = self.gate(x, replay)
        slots, offsets = sort_pairs(routing.experts, routing.loads)
        pairs = self.experts(spread(self.routed_expert_down_proj(x), slots), offsets)
        routed = gather(pairs, slots, routing.weights)
        y = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return y if self.shared_experts is None else y + self.shared_experts(x), routing
