"""Stable LatentMoE, its router, and experts that stay MXFP4 in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from k3.config.model import MoEConfig
from k3.errors import UserError
from k3.kernels.matmul import exact_linear, grouped_linear
from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.mx.reference import BLOCK
from k3.kernels.packed import packed_linear
from k3.kernels.pairs import gather, sort_pairs, spread
from k3.kernels.route import BINS, histogram_range, route
from k3.model.basic import MLP, Caps, Linear, RMSNorm, glu
from k3.model.mx import pack_mxfp4, unpack_mxfp4

# The sigmoid router, whose bias chooses experts but never weighs them.

__all__ = ["BINS", "Router", "Routing", "histogram_range"]


@dataclass(frozen=True)
class Routing:
    experts: Tensor
    """[tokens, chosen]"""
    weights: Tensor
    """[tokens, chosen]"""
    loads: Tensor
    """[experts]: tokens that each received."""
    histogram: Tensor | None
    """[experts, BINS]: counts of `cut-off − score`, while the router is being balanced."""
    scores: Tensor
    """[tokens, experts]"""


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.experts))
        self.balancing = False

    def forward(self, x: Tensor, replay: Tensor | None = None) -> Routing:
        c = self.config
        scores = exact_linear(x, self.weight).sigmoid()
        if replay is None:
            balancing = self.balancing and torch.is_grad_enabled()
            bias = self.e_score_correction_bias
            experts, loads, histogram = route(scores, bias, c.chosen, histogram=balancing)
        else:
            experts, histogram = replay.long(), None
            flat = experts.flatten()  # On a GPU, `bincount` would make the host wait.
            loads = flat.new_zeros(c.experts).scatter_add_(0, flat, torch.ones_like(flat))
        weights = scores.gather(1, experts)
        if c.renormalize and c.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights if c.scale == 1 else weights * c.scale
        return Routing(experts, weights, loads, histogram, scores)


# Stable LatentMoE: y = Σ E_s(x) + W_up · RMSNorm(Σ p_i · E_i(W_down x)).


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


# Frozen experts that stay MXFP4 in memory, at 4.25 bits a weight.

PIECE_WEIGHTS = 1 << 24
"""The most weights that exist in fp32 at a time, unless one expert has more."""


class PackedStack(nn.Module):
    """Stands in for a `StackedLinear`."""

    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        """weight: [experts, out, in]; on the meta device only its shape counts."""
        super().__init__()
        *rows, inputs = self.shape = weight.shape
        if inputs % BLOCK:
            raise UserError(f"MXFP4 needs experts' sizes in multiples of {BLOCK}, not {inputs}")
        for name, columns in (("weight_packed", inputs // 2), ("weight_scale", inputs // BLOCK)):
            self.register_buffer(name, weight.new_empty(*rows, columns, dtype=torch.uint8))
        if not weight.is_meta:
            self.store(weight.__getitem__)

    def store(self, matrices: Callable[[slice], Tensor]) -> None:
        for piece in pieces(self.shape):
            self.weight_packed[piece], self.weight_scale[piece] = pack_mxfp4(matrices(piece))

    def unpack(self, piece: slice) -> Tensor:
        return unpack_mxfp4(self.weight_packed[piece], self.weight_scale[piece])

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        if x.requires_grad:
            return piecewise_linear(x, offsets, self.shape, self.unpack)
        return packed_linear(x, self.weight_packed, self.weight_scale, offsets)


def pack_experts(model: nn.Module) -> None:
    # By name, so that nothing keeps a stack alive once it is replaced.
    for name in [n for n, module in model.named_modules() if isinstance(module, StackedLinear)]:
        model.set_submodule(name, PackedStack(model.get_parameter(f"{name}.weight")))


def pieces(shape: torch.Size) -> list[slice]:
    """Runs of experts, out of a stack of `shape`: [experts, out, in]."""
    step = max(1, PIECE_WEIGHTS // shape[1:].numel())
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def piecewise_linear(
    x: Tensor, offsets: Tensor, shape: torch.Size, matrices: Callable[[slice], Tensor]
) -> Tensor:
    """`grouped_linear` with matrices that are made a piece at a time, and again for backward."""

    def product(rows: Tensor, piece: slice) -> Tensor:
        within = offsets[piece.start : piece.stop + 1] - offsets[piece.start]
        return grouped_linear(rows, matrices(piece), within)

    bounds, runs = offsets.tolist(), pieces(shape)
    groups = torch.split(x, [bounds[piece.stop] - bounds[piece.start] for piece in runs])
    products = [
        checkpoint(product, rows, piece, use_reentrant=False, preserve_rng_state=False)
        if torch.is_grad_enabled()
        else product(rows, piece)
        for rows, piece in zip(groups, runs, strict=True)
        if len(rows)
    ]
    return torch.cat(products) if products else x.new_empty(0, shape[1])
