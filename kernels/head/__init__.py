"""Losses and scores over the vocabulary that never hold all logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from k3.kernels.head.scores import log_acceptance, log_probs
from k3.kernels.matmul import linear
from k3.kernels.native import run

__all__ = ["ChunkLoss", "head_log_probs", "head_loss", "log_acceptance", "log_probs"]

ChunkLoss = Callable[[Tensor, slice], Tensor]
"""Maps logits [chunk, vocabulary], and which tokens they are, to the chunk's summed loss."""


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    # On a CPU the logits should stay in the cache; on a GPU a chunk should fill the device.
    size = max(512, (2**19 if hidden.is_cpu else 2**28) // len(weight))
    return (slice(first, first + size) for first in range(0, len(hidden), size))


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits can be freed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, loss: ChunkLoss) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        dhidden = torch.empty_like(hidden)
        weight = weight.detach().requires_grad_(weight.requires_grad)
        for rows in _chunks(hidden, weight):
            with torch.enable_grad():
                chunk = hidden[rows].detach().requires_grad_()
                value = loss(linear(chunk, weight), rows)
            value.backward()
            assert chunk.grad is not None
            dhidden[rows] = chunk.grad
            total += value.detach()
        ctx.save_for_backward(dhidden, weight.grad)
        return total

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if d is None else d * dtotal for d in ctx.saved_tensors), None


def head_loss(hidden: Tensor, weight: Tensor, loss: ChunkLoss) -> Tensor:
    """hidden: [tokens, d], weight: [vocabulary, d] -> the sum of `loss` over all chunks."""
    if torch.is_grad_enabled():
        return run(_HeadLoss, hidden, weight, loss)
    parts = (loss(linear(hidden[rows], weight), rows) for rows in _chunks(hidden, weight))
    return sum(parts, hidden.new_zeros((), dtype=torch.float32))


@torch.no_grad()
def head_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0
) -> Tensor:
    """hidden: [tokens, d], targets: [tokens] -> [tokens], without a gradient."""
    result = hidden.new_empty(len(hidden), dtype=torch.float32)
    for rows in _chunks(hidden, weight):
        result[rows] = log_probs(linear(hidden[rows], weight), targets[rows], temperature)
    return result
