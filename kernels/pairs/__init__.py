"""Moves tokens to their experts and back.

A pair is a token with one of its experts. `slots: [tokens, chosen]` holds each pair's row once the
pairs are sorted by expert.
"""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import dense, run
from k3.kernels.pairs import cpu, reference


def sort_pairs(experts: Tensor, loads: Tensor) -> tuple[Tensor, Tensor]:
    """experts: [tokens, chosen], loads: [experts] -> the slots, and where each expert's start."""
    operation = cpu.sort_pairs if use_native(experts) else reference.sort_pairs
    return operation(experts, loads)


def spread(x: Tensor, slots: Tensor) -> Tensor:
    """x: [tokens, width] -> [pairs, width]: a copy of each token in each of its slots."""
    if use_native(x):
        return run(_Spread, cpu, x, slots)
    if use_triton(x):
        from k3.kernels.pairs import gpu

        return run(_Spread, gpu, x, slots)
    return reference.spread(x, slots)


def gather(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """y: [pairs, width], weights: [tokens, chosen] -> each token's weighted sum of its slots."""
    if use_native(y):
        return run(_Gather, cpu, dense(y), slots, dense(weights))
    if use_triton(y):
        from k3.kernels.pairs import gpu

        return run(_Gather, gpu, y.contiguous(), slots, dense(weights))
    return reference.gather(y, slots, weights)


class _Spread(torch.autograd.Function):
    """Each of the two operations is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, slots: Tensor) -> Any:
        ctx.save_for_backward(slots)
        ctx.kernels = kernels
        return kernels.spread(x, slots, None, None, None)

    @staticmethod
    def backward(ctx: Any, dpairs: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.kernels.gather(dpairs, ctx.saved_tensors[0], None), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, y: Tensor, slots: Tensor, weights: Tensor) -> Any:
        ctx.save_for_backward(y, slots, weights)
        ctx.kernels = kernels
        return kernels.gather(y, slots, weights)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        y, slots, weights = ctx.saved_tensors
        dweights = torch.empty_like(weights)
        return None, ctx.kernels.spread(dx, slots, weights, y, dweights), None, dweights
