"""Cross-entropy, for pretraining, SFT and validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.errors import UserError
from k3.kernels.head import log_probs
from k3.model import K3, CausalLM
from k3.model.layer import Layer
from k3.records.batch import Batch, Example
from k3.train.learner import Loss
from k3.train.passes import Objective, run_passes


def cross_entropy(model: CausalLM, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum. Tokens of weight 0 never reach the head."""
    used = weights.nonzero()[:, 0]
    targets, weights = targets[used], weights[used]
    return model.head_loss(
        hidden.index_select(0, used),
        lambda logits, rows: -(log_probs(logits, targets[rows]) * weights[rows]).sum(),
    )


@dataclass(frozen=True)
class NextToken:
    mtp_weight: float = 0.0
    """Weight of the MTP layer's loss on the token after the next."""

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        output = model(batch)
        main = cross_entropy(model, output.hidden, batch.targets, batch.weights)
        if not isinstance(model, K3) or model.mtp is None or not self.mtp_weight:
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


@dataclass(frozen=True)
class HeldOutLoss:
    """A model's loss and its experts' loads on text that it does not train on."""

    nats: float
    tokens: float
    loads: Tensor
    """[MoE layers, experts]; empty but for K3."""


def read(model: CausalLM, examples: Sequence[Example], compute: Compute) -> HeldOutLoss:
    """Ranks that share the model call this together, with the same examples."""
    with model.frozen():
        totals = run_passes(model, NextToken(), examples, compute)
    nats, tokens = float(totals.sums["loss"]), float(totals.sums["count"])
    if not isinstance(model, K3):
        return HeldOutLoss(nats, tokens, torch.zeros(0, 0))
    config = model.config
    loads = torch.zeros(config.layers - config.dense_layers, config.moe.experts)
    for own, layer in zip(loads, list(model.layers)[config.dense_layers :], strict=True):
        if isinstance(layer, Layer):
            own += totals.loads[layer.block_sparse_moe.gate].cpu()
    model.mesh.pipeline.sum(loads)
    return HeldOutLoss(nats, tokens, loads)


@dataclass(frozen=True)
class WithBalanceLoss:
    """Adds Σ_layers Σ_j f_j · P_j over the micro-batch: an expert's load over the mean load, times
    its mean share of a token's scores. Each layer's term is 1 when the loads are even.

    K3 does without this auxiliary loss; only a baseline uses it.
    """

    objective: Objective
    weight: float

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        if model.mesh.pipeline.size > 1:
            raise UserError("pretrain.balance: `loss` does not run on a pipeline of several ranks")
        loss, term = self.objective(model, batch), torch.zeros((), device=model.device)
        for routing in loss.signals.routings.values():
            shares = (routing.scores / routing.scores.sum(-1, keepdim=True)).mean(0)
            term = term + (routing.loads / routing.loads.float().mean() * shares).sum()
        added = term * loss.count
        sums = loss.sums | {"balance_loss": added}
        return replace(loss, total=loss.total + self.weight * added, sums=sums)
