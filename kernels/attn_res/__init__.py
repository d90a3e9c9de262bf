"""The AttnRes mix: Σ softmax_i(w · RMSNorm(source_i)) source_i."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3.kernels.attn_res import reference
from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense, partial_sums, run


class _AttnRes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: Tensor, eps: float, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(w, *sources)
        ctx.sizes = (len(sources), *sources[0].shape, float(eps))
        y = torch.empty_like(sources[0])
        call("attn_res_forward", *ctx.sizes, sources, w, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        w, *sources = ctx.saved_tensors
        dy = dense(dy)
        dsources, dw = tuple(map(torch.empty_like, sources)), partial_sums(*dy.shape)
        call("attn_res_backward", *ctx.sizes, tuple(sources), w, dy, dsources, dw)
        return dw.sum(0), None, *dsources


def attn_res_cpu(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    return run(_AttnRes, dense(w), eps, *map(dense, sources))


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    """sources: each [tokens, d], w: [d] -> [tokens, d] in fp32."""
    if use_native(w):
        return attn_res_cpu(sources, w, eps)
    if use_triton(w):
        from k3.kernels.attn_res import gpu

        return gpu.attn_res(sources, w, eps)
    return reference.attn_res(sources, w, eps)
