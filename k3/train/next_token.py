"""Cross-entropy, for pretraining, SFT and validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.errors import UserError
from k3.kernels.head import head_loss, log_probs
from k3.model import K3
from k3.model.layer import Layer
from k3.model.parallel.shard import mesh_of
from k3.records.batch import Batch, Example
from k3.train.learner import Loss
from k3.train.passes import Objective, run_passes

# Cross-entropy, for pretraining and SFT.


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


# A model's loss and its experts' loads on text that it does not train on.


@dataclass(frozen=True)
class Reading:
    nats: float
    tokens: float
    loads: Tensor
    """[MoE layers, experts]"""


def read(model: K3, examples: Sequence[Example], compute: Compute) -> Reading:
    """Ranks that share the model call this together, with the same examples."""
    with model.frozen():
        tally = run_passes(model, NextToken(), examples, compute)
    config = model.config
    loads = torch.zeros(config.layers - config.dense_layers, config.moe.experts)
    for own, layer in zip(loads, list(model.layers)[config.dense_layers :], strict=True):
        if isinstance(layer, Layer):
            own += tally.loads[layer.block_sparse_moe.gate].cpu()
    mesh_of(model).pipeline.sum(loads)
    return Reading(float(tally.sums["loss"]), float(tally.sums["count"]), loads)


# The auxiliary balance loss, which K3 does without. Only a baseline uses it.


@dataclass(frozen=True)
class WithBalanceLoss:
    """Adds Σ_layers Σ_j f_j · P_j over the micro-batch: an expert's load over the mean load, times
    its mean share of a token's scores. Each layer's term is 1 when the loads are even."""

    objective: Objective
    weight: float

    def __call__(self, model: K3, batch: Batch) -> Loss:
        if mesh_of(model).pipeline.size > 1:
            raise UserError("pretrain.balance: `loss` does not run on a pipeline of several ranks")
        loss, term = self.objective(model, batch), torch.zeros((), device=model.device)
        for routing in loss.signals.routings.values():
            shares = (routing.scores / routing.scores.sum(-1, keepdim=True)).mean(0)
            term = term + (routing.loads / routing.loads.float().mean() * shares).sum()
        added = term * loss.count
        sums = loss.sums | {"balance_loss": added}
        return replace(loss, total=loss.total + self.weight * added, sums=sums)
