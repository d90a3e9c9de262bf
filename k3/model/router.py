"""The sigmoid router, whose bias chooses experts but never weighs them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from k3.config.model import MoEConfig
from k3.kernels.matmul import linear

BINS = 1000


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


def histogram_range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first bin starts and how wide each is; they span [b_min − 1, b_max + 1]."""
    return bias.min() - 1, (bias.max() - bias.min() + 2) / BINS


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.experts))
        self.balancing = False

    def forward(self, x: Tensor, replay: Tensor | None = None) -> Routing:
        c, bias = self.config, self.e_score_correction_bias
        with torch.autocast(x.device.type, enabled=False):
            scores = linear(x.float(), self.weight).sigmoid()
        histogram = None
        if replay is None:
            best, experts = (scores.detach() + bias).topk(c.chosen + 1)
            experts = experts[:, :-1]
            if self.balancing and torch.is_grad_enabled():
                histogram = self._histogram(best[:, -1:] - scores.detach())
        else:
            experts = replay.long()
        weights = scores.gather(1, experts)
        if c.renormalize and c.chosen > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        loads = experts.flatten().bincount(minlength=c.experts)
        return Routing(experts, weights * c.scale, loads, histogram)

    def _histogram(self, margins: Tensor) -> Tensor:
        experts = self.config.experts
        low, width = histogram_range(self.e_score_correction_bias)
        bins = ((margins - low) / width).long().clamp(0, BINS - 1)
        bins += torch.arange(experts, device=bins.device) * BINS
        return bins.flatten().bincount(minlength=experts * BINS).view(experts, BINS)
