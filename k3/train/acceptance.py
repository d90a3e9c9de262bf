"""The draft's loss: −log Σ_v min(p_v, q_v), the log of its acceptance rate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from k3.kernels.head import head_loss, log_acceptance
from k3.model import K3, CausalLM
from k3.model.attention import Unrolled
from k3.model.layer import Signals
from k3.records.batch import Batch
from k3.train.learner import Loss


@dataclass(frozen=True)
class Acceptance:
    """Runs the draft `unroll` steps on its own outputs, from every position, as EAGLE-3 does."""

    unroll: int

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        assert isinstance(model, K3) and model.mtp is not None
        with torch.no_grad():
            target = model(batch)
        features, unrolled = model.mtp.features(target.taps), Unrolled()
        totals, counts, largest = [], [], []
        for step in range(self.unroll):
            embeddings = model.embed_tokens(batch.ahead(batch.targets, step))
            hidden, features, signals = model.mtp.predict(
                features, embeddings, batch.cu_seqlens, unrolled
            )
            weights = batch.ahead(batch.weights, step + 1)
            totals.append(_rejection(model, hidden, batch.ahead(target.hidden, step + 1), weights))
            counts.append(weights.sum())
            largest.append(signals.largest_logits)
        tops = {mla: torch.stack([top[mla] for top in largest]).amax(0) for mla in largest[0]}
        return Loss(torch.stack(totals).sum(), torch.stack(counts).sum(), Signals({}, tops))


def _rejection(model: K3, draft: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """draft, target: [tokens, width], the head's inputs for the same tokens."""
    used = weights.nonzero()[:, 0]
    target, weights = target[used], weights[used]

    def loss(logits: Tensor, rows: slice) -> Tensor:
        with torch.no_grad():
            wanted = model.lm_head(target[rows])
        return -(log_acceptance(logits, wanted) * weights[rows]).sum()

    return head_loss(draft.index_select(0, used), model.lm_head.weight, loss)
