from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3.kernels.native import call, dense, partial_sums, run


def _pointers(tensors: Sequence[Tensor]) -> Tensor:
    return torch.frombuffer(array("q", map(Tensor.data_ptr, tensors)), dtype=torch.int64)


class _AttnRes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: Tensor, eps: float, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(w, *sources)
        ctx.sizes = (len(sources), *sources[0].shape, float(eps))
        y = torch.empty_like(sources[0])
        call("attn_res_forward", *ctx.sizes, _pointers(sources), w, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        w, *sources = ctx.saved_tensors
        dy = dense(dy)
        dsources, dw = [torch.empty_like(dy) for _ in sources], partial_sums(*dy.shape)
        call("attn_res_backward", *ctx.sizes, _pointers(sources), w, dy, _pointers(dsources), dw)
        return dw.sum(0), None, *dsources


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    return run(_AttnRes, dense(w), eps, *map(dense, sources))
