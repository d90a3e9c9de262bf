from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    return run(_AttnRes, dense(w), eps, *map(dense, sources))
