"""What follows a step of K3: Quantile Balancing and QK-clip."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from k3.model.attention import MLA
from k3.model.layer import Signals
from k3.model.moe import Router, histogram_range


class SignalTotals:
    """What the signals of a step's micro-batches add up to, for the layers that this rank holds."""

    def __init__(self) -> None:
        self.loads: dict[Router, Tensor] = defaultdict(lambda: torch.tensor(0))
        self.histograms: dict[Router, Tensor] = defaultdict(lambda: torch.tensor(0))
        self.largest_logits: dict[MLA, Tensor] = {}

    def observe(self, signals: Signals, counts: bool) -> None:
        """Signals that do not count still give this rank the entries that the others have."""
        for router, routing in signals.routings.items():
            self.loads[router] = self.loads[router].add(routing.loads, alpha=int(counts))
            if (histogram := routing.histogram) is not None:
                self.histograms[router] = self.histograms[router].add(histogram, alpha=int(counts))
        for mla, largest in signals.largest_logits.items():
            if not counts:
                largest = torch.full_like(largest, -torch.inf)
            self.largest_logits[mla] = largest.maximum(self.largest_logits.get(mla, largest))


@dataclass(frozen=True)
class QuantileBalancer:
    """b_j = −quantile_{1−k/n}(s_j − α), with no balance loss."""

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


Balancer = QuantileBalancer | SignBalancer


@torch.no_grad()
def qk_clip(mla: MLA, largest: Tensor, threshold: float) -> None:
    """largest: [heads]. Shrinks the queries and keys of a head whose logits pass the threshold."""
    c = mla.config
    factor = (threshold / largest.clamp(min=threshold))[:, None]
    own = factor.sqrt().expand(-1, c.key_dim)
    # The key that all heads share stays, so the query that meets it takes the whole factor.
    query = torch.cat([own, factor.expand(-1, c.shared_key_dim)], 1)
    key_and_value = torch.cat([own, own.new_ones(c.heads, c.value_dim)], 1)
    (mla.q_proj if c.q_rank is None else mla.q_b_proj).scale_rows(query.flatten())
    mla.kv_b_proj.scale_rows(key_and_value.flatten())
