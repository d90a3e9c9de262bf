"""The sigmoid router, whose bias chooses experts but never weighs them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from k3.config.model import MoEConfig
from k3.kernels.matmul import exact_linear
from k3.kernels.route import BINS, histogram_range, route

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
            loads = experts.flatten().bincount(minlength=c.experts)
        weights = scores.gather(1, experts)
        if c.renormalize and c.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights if c.scale == 1 else weights * c.scale
        return Routing(experts, weights, loads, histogram, scores)
