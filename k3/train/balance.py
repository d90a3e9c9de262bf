"""What follows a step of K3: Quantile Balancing and QK-clip."""

from dataclasses import dataclass

import torch
from torch import Tensor

from k3.model.attention import MLA
from k3.model.moe import Router, histogram_range

# Quantile Balancing: b_j = −quantile_{1−k/n}(s_j − α), with no balance loss.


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


# QK-clip: shrinks the query and key weights of a head whose logits have grown too large.


@torch.no_grad()
def qk_clip(mla: MLA, largest: Tensor, threshold: float) -> None:
    """largest: [heads]. Scales such a head's logits by `threshold / largest`."""
    c = mla.config
    factor = (threshold / largest.clamp(min=threshold))[:, None]
    own = factor.sqrt().expand(-1, c.key_dim)
    # The key that all heads share stays, so the query that meets it takes the whole factor.
    query = torch.cat([own, factor.expand(-1, c.shared_key_dim)], 1)
    key_and_value = torch.cat([own, own.new_ones(c.heads, c.value_dim)], 1)
    (mla.q_proj if c.q_rank is None else mla.q_b_proj).scale_rows(query.flatten())
    mla.kv_b_proj.scale_rows(key_and_value.flatten())
