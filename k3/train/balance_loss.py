"""The auxiliary balance loss, which K3 does without. Only a baseline uses it."""

from dataclasses import dataclass, replace

import torch

from k3.errors import UserError
from k3.model import K3
from k3.parallel.share import mesh_of
from k3.records.batch import Batch
from k3.train.passes import Loss, Objective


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
