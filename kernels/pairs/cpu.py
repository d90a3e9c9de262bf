from typing import Any

import torch
from torch import Tensor

from k3.kernels.native import call, dense, run


def sort_pairs(experts: Tensor, loads: Tensor) -> tuple[Tensor, Tensor]:
    slots, offsets = experts.new_empty(experts.shape), loads.new_empty(loads.shape[0] + 1)
    call("sort_pairs", experts.numel(), loads.shape[0], experts.contiguous(), loads, slots, offsets)
    return slots, offsets


def _spread(x: Tensor, slots: Tensor, *weighted: Tensor | None) -> Tensor:
    pairs = x.new_empty((slots.numel(), x.shape[1]))
    call("spread", *slots.shape, x.shape[1], slots, x, *weighted, pairs)
    return pairs


def _gather(y: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    x = y.new_empty((slots.shape[0], y.shape[1]))
    call("gather", *slots.shape, y.shape[1], slots, y, weights, x)
    return x


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return _spread(x, slots, None, None, None)

    @staticmethod
    def backward(ctx: Any, dpairs: Tensor) -> tuple[Tensor, None]:
        return _gather(dense(dpairs), ctx.saved_tensors[0], None), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(y, slots, weights)
        return _gather(y, slots, weights)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None, Tensor]:
        y, slots, weights = ctx.saved_tensors
        dweights = torch.empty_like(weights)
        return _spread(dense(dx), slots, weights, y, dweights), None, dweights


def spread(x: Tensor, slots: Tensor) -> Tensor:
    return run(_Spread, dense(x), slots)


def gather(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return run(_Gather, dense(y), slots, dense(weights))
