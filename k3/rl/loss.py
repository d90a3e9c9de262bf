"""The policy loss: maximise keep(ρ) · ρ · advantage − τ · (log ρ)² on each sampled token."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from k3.config.rl import PolicyConfig
from k3.kernels.head import head_loss, log_probs
from k3.model import K3
from k3.records.batch import Batch
from k3.train import Loss


@dataclass(frozen=True)
class PolicyLoss:
    config: PolicyConfig

    def __call__(self, model: K3, batch: Batch) -> Loss:
        c = self.config
        assert batch.log_probs is not None and batch.advantages is not None
        output = model(batch if c.replay_experts else replace(batch, experts=None))
        used = batch.weights.nonzero()[:, 0]
        targets, weights, old, advantages = (
            x[used] for x in (batch.targets, batch.weights, batch.log_probs, batch.advantages)
        )
        gaps = torch.empty_like(old)

        def loss(logits: Tensor, rows: slice) -> Tensor:
            log_ratio = log_probs(logits, targets[rows], c.temperature) - old[rows]
            gaps[rows] = log_ratio.detach().abs()
            # Clamped, so that a ratio far outside the kept range cannot overflow.
            ratio = log_ratio.clamp(max=30).exp()
            keep = (c.ratio_low <= ratio) & (ratio <= c.ratio_high)
            gain = keep * ratio * advantages[rows] - c.regularizer * log_ratio.square()
            return -(gain * weights[rows]).sum()

        total = head_loss(output.hidden.index_select(0, used), model.lm_head.weight, loss)
        return Loss(total, weights.sum(), output.signals, {"log_prob_gap": (gaps * weights).sum()})
