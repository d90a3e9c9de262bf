"""Swish of a causal, depthwise convolution that never looks across a document's start."""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense, run
from k3.kernels.short_conv import reference


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, cu_seqlens: Tensor, carry: Carry | None
    ) -> Tensor:
        ctx.save_for_backward(x, taps, cu_seqlens)
        ctx.carried = carry is not None
        y = torch.empty_like(x)
        memory = (carry.buffer, carry.rows, carry.update) if carry else (None, None, False)
        call("conv_forward", cu_seqlens.shape[0] - 1, *taps.shape, cu_seqlens, x, taps, *memory, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.carried:
            raise RuntimeError("a carried window is for inference only")
        x, taps, cu_seqlens = ctx.saved_tensors
        sequences = cu_seqlens.shape[0] - 1
        dx, dtaps = torch.empty_like(x), x.new_zeros(sequences, *taps.T.shape)
        call("conv_backward", sequences, *taps.shape, cu_seqlens, x, taps, dense(dy), dx, dtaps)
        return dx, dtaps.sum(0).T, None, None


def short_conv_cpu(
    x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None
) -> Tensor:
    return run(_ShortConv, dense(x), dense(weight), cu_seqlens, carry)


def short_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None) -> Tensor:
    """x: [tokens, channels], weight: [channels, taps]; the last tap meets the current token.

    The carry is the window of earlier inputs, [rows, taps − 1, channels].
    """
    if use_native(x):
        return short_conv_cpu(x, weight, cu_seqlens, carry)
    if use_triton(x):
        from k3.kernels.short_conv import gpu

        return gpu.short_conv(x, weight, cu_seqlens, carry)
    return reference.short_conv(x, weight, cu_seqlens, carry)
