"""Quantile Balancing: b_j = −quantile_{1−k/n}(s_j − α), with no balance loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from k3.model.router import Router, histogram_range


@dataclass(frozen=True)
class QuantileBalancer:
    smoothing: float = 0.0
    """The old bias's share of the new one."""

    @torch.no_grad()
    def update(self, router: Router, histogram: Tensor) -> None:
        """histogram: [experts, bins], summed over the step's micro-batches and ranks."""
        bias = router.e_score_correction_bias
        low, width = histogram_range(bias)
        running = histogram.cumsum(1)
        load = running[:, -1:].double() * router.config.chosen / router.config.experts
        index = (running < load.ceil()).sum(1, keepdim=True)
        own = histogram.gather(1, index)
        inside = ((load - (running.gather(1, index) - own)) / own).clamp(0, 1)
        estimate = low + (index + inside)[:, 0].float() * width
        bias.lerp_(estimate - estimate.mean(), 1 - self.smoothing)


@dataclass(frozen=True)
class SignBalancer:
    """The baseline from DeepSeek-V3: b_j += rate · sign(mean load − load_j)."""

    rate: float

    @torch.no_grad()
    def update(self, router: Router, loads: Tensor) -> None:
        """loads: [experts], summed over the step's micro-batches and ranks."""
        error = loads.sum() - loads * len(loads)
        router.e_score_correction_bias.add_(error.sign(), alpha=self.rate)
