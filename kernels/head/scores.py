"""One number for each token from its logits, with no softmax stored for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.head import cpu, reference
from k3.kernels.native import dense, run

SUMS = 4
"""The most numbers that a kernel keeps for a token."""


def log_probs(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """logits: [tokens, vocabulary], targets: [tokens] -> [tokens] in fp32."""
    if use_native(logits):
        return run(_Score, cpu.log_probs, dense(logits), targets.long(), 1 / temperature)
    if use_triton(logits):
        from k3.kernels.head import gpu

        return run(_Score, gpu.log_probs, logits.contiguous(), targets, 1 / temperature)
    return reference.log_probs(logits, targets, temperature)


def log_acceptance(draft: Tensor, target: Tensor) -> Tensor:
    """log Σ_v min(p_v, q_v) of logits [tokens, vocabulary]. Only the draft's get a gradient."""
    if use_native(draft):
        return run(_Score, cpu.log_acceptance, dense(draft), dense(target.detach()), 1.0)
    if use_triton(draft):
        from k3.kernels.head import gpu

        return run(_Score, gpu.log_acceptance, draft.contiguous(), target.detach(), 1.0)
    return reference.log_acceptance(draft, target)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., None], logits: Tensor, against: Tensor, scale: float
    ) -> Tensor:
        against, y = against.contiguous(), logits.new_empty(logits.shape[0], dtype=torch.float32)
        sums = y.new_empty(SUMS * logits.shape[0])
        kernel(logits, against, scale, sums, y, None)
        ctx.save_for_backward(logits, against, sums)
        ctx.kernel, ctx.scale = kernel, scale
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        logits, against, sums = ctx.saved_tensors
        dlogits = torch.empty_like(logits)
        ctx.kernel(logits, against, ctx.scale, sums, dense(dy), dlogits)
        return None, dlogits, None, None
