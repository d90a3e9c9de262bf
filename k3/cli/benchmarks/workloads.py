"""k3's own side of the speed measurements. Unlike the baselines, it needs no `transformers`."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from k3.cli.benchmarks.ratio import fastest
from k3.config.compute import Compute
from k3.config.model import KDAConfig, ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.kernels.kda import DecayGate
from k3.model import K3
from k3.model.balance import QuantileBalancer
from k3.model.device import autocast
from k3.model.initialize import initialize
from k3.records.batch import Example, offsets
from k3.train import Learner
from k3.train.next_token import NextToken

Work = Callable[[], object]


def best_seconds(works: Mapping[str, Work], rounds: int, compute: Compute) -> dict[str, float]:
    def finished(work: Work) -> None:
        with autocast(compute):
            work()
        if compute.device != "cpu":
            torch.cuda.synchronize(compute.device)

    return fastest({name: partial(finished, work) for name, work in works.items()}, rounds)


def activation_dtype(compute: Compute) -> torch.dtype:
    narrow = compute.device != "cpu" and compute.precision == "bf16"
    return torch.bfloat16 if narrow else torch.float32


def kda_pass(
    function: Callable[..., tuple[Tensor, ...]], c: KDAConfig, lengths: list[int], compute: Compute
) -> Work:
    """Forward and backward, from the gate's input on."""
    tokens, dtype = sum(lengths), activation_dtype(compute)
    with torch.device(compute.device):
        *inputs, do = (torch.randn(tokens, c.heads, c.head_dim, dtype=dtype) for _ in range(5))
        bias = torch.full((c.heads * c.head_dim,), -3.0)
        inputs += [torch.rand(tokens, c.heads), torch.zeros(c.heads), bias]
    leaves, cu_seqlens = [x.requires_grad_() for x in inputs], offsets(lengths)
    arguments = (*leaves[:5], DecayGate(leaves[5], leaves[6], c.gate_bound), cu_seqlens, None)
    return lambda: torch.autograd.grad(function(*arguments)[0], leaves, do)


def new_model(shape: ModelConfig, compute: Compute) -> K3:
    with torch.device(compute.device):
        model = K3(shape)
    initialize(model, 0)
    return model


def training_step(model: K3, tokens: Tensor, compute: Compute) -> Work:
    learner = Learner(model, OptimizerConfig(lr=1e-4), 100, compute, QuantileBalancer())
    return partial(learner.step, NextToken(), [Example(row) for row in tokens.numpy()])
