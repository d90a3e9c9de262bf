"""Cross-entropy, for pretraining and SFT."""

from dataclasses import dataclass

from torch import Tensor

from k3.kernels.head import head_loss, log_probs
from k3.model import K3
from k3.records.batch import Batch
from k3.train.learner import Loss


def cross_entropy(model: K3, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum. Tokens of weight 0 never reach the head."""
    used = weights.nonzero()[:, 0]
    targets, weights = targets[used], weights[used]
    return head_loss(
        hidden.index_select(0, used),
        model.lm_head.weight,
        lambda logits, rows: -(log_probs(logits, targets[rows]) * weights[rows]).sum(),
    )


@dataclass(frozen=True)
class NextToken:
    mtp_weight: float = 0.0
    """Weight of the MTP layer's loss on the token after the next."""

    def __call__(self, model: K3, batch: Batch) -> Loss:
        output = model(batch)
        main = cross_entropy(model, output.hidden, batch.targets, batch.weights)
        if model.mtp is None or not self.mtp_weight:
            return Loss(main, batch.weights.sum(), output.signals)
        hidden, _, signals = model.mtp.predict(
            model.mtp.features(output.taps), model.embed_tokens(batch.targets), batch.cu_seqlens
        )
        second = cross_entropy(
            model, hidden, batch.ahead(batch.targets, 1), batch.ahead(batch.weights, 1)
        )
        return Loss(
            main + self.mtp_weight * second,
            batch.weights.sum(),
            output.signals | signals,
            {"next_token_loss": main, "mtp_loss": second},
        )
