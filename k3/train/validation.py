"""A model's loss and its experts' loads on text that it does not train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.model import K3
from k3.model.layer import Layer
from k3.parallel.share import mesh_of
from k3.records.batch import Example
from k3.train.next_token import NextToken
from k3.train.passes import run_passes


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
