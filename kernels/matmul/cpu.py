from typing import Any

import torch
from torch import Tensor

from k3.kernels.native import call, dense, run


def _product(a: Tensor, b: Tensor, offsets: Tensor | None, *, transposed: bool = False) -> Tensor:
    """a: [rows, k], contiguous; b: [k, n] or its transpose, and with offsets a stack of those."""
    rows, k = a.shape
    groups, depth, n = (1, *b.shape)[-3:]
    between, down, across = (0, *b.stride())[-3:]
    if transposed:
        depth, n, down, across = n, depth, across, down
    if depth != k:
        raise ValueError(f"cannot multiply {rows} × {k} by {depth} × {n}")
    out = a.new_empty((rows, n))
    call("grouped_product", groups, offsets, rows, n, k, a, b, between, down, across, out)
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        return _product(x, weight, offsets, transposed=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        dy, dx, dweight = dense(dy), None, None
        if ctx.needs_input_grad[0]:
            dx = _product(dy, weight, offsets)
        if ctx.needs_input_grad[1]:
            dweight = weight.new_empty(weight.shape)
            groups = 1 if offsets is None else len(weight)
            call("grouped_outer", groups, offsets, *dy.shape, x.shape[1], dy, x, dweight)
        return dx, dweight, None


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
    return run(_GroupedLinear, dense(x), dense(weight), offsets)


def batched(a: Tensor, b: Tensor) -> Tensor:
    count, m, k = a.shape
    offsets = torch.arange(count + 1) * m
    return _product(a.contiguous().view(-1, k), b.float(), offsets).view(count, m, -1)
