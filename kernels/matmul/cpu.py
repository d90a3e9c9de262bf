from typing import Any

import torch
from torch import Tensor

from k3.kernels.native import call, dense


def _product(a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
    """a: [rows, k], contiguous; b: [k, n], or [groups, k, n] with offsets."""
    (rows, k), n = a.shape, b.shape[-1]
    if b.shape[-2] != k:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    out = a.new_empty(rows, n)
    groups, strides = (1, (0, *b.stride())) if offsets is None else (len(b), b.stride())
    call("grouped_product", groups, offsets, rows, n, k, a, b, *strides, out)
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        return _product(x, weight.mT, offsets)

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
    if not torch.is_grad_enabled():
        return _product(x.contiguous(), weight.float().mT, offsets)
    y: Tensor = _GroupedLinear.apply(x.contiguous(), weight.float(), offsets)
    return y


def batched(a: Tensor, b: Tensor) -> Tensor:
    count, m, k = a.shape
    offsets = torch.arange(count + 1) * m
    return _product(a.contiguous().view(-1, k), b.float(), offsets).view(count, m, -1)
