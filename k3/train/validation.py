"""A model's loss and its experts' loads on text that it does not train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.model import K3
from k3.model.device import autocast
from k3.records.batch import Example, micro_batches
from k3.train.next_token import NextToken


@dataclass(frozen=True)
class Reading:
    nats: float
    tokens: float
    loads: Tensor
    """[MoE layers, experts]"""


def read(model: K3, examples: Sequence[Example], compute: Compute) -> Reading:
    nats = tokens = 0.0
    loads = torch.zeros(model.config.layers - model.config.dense_layers, model.config.moe.experts)
    with model.frozen(), autocast(compute):
        for batch in micro_batches(examples, compute.micro_batch_tokens):
            loss = NextToken()(model, batch.to(model.device))
            nats, tokens = nats + float(loss.total), tokens + float(loss.count)
            for layer, routing in enumerate(loss.signals.routings.values()):
                loads[layer] += routing.loads.cpu()
    return Reading(nats, tokens, loads)
