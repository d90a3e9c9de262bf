"""Rounding to the OCP Microscaling formats, with a straight-through gradient."""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.mx import reference
from k3.kernels.mx.reference import BLOCK, E2M1, E4M3, Element
from k3.kernels.native import call, dense, run


def round_mx(x: Tensor, element: Element) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    call("round_mx", x.numel() // BLOCK, *element, dense(x), y)
    return y


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, element: Element) -> Tensor:
        if x.shape[-1] % BLOCK:
            raise ValueError(f"MX blocks hold {BLOCK} values, and this row has {x.shape[-1]}")
        if use_triton(x):
            from k3.kernels.mx import gpu

            return gpu.round_mx(x, element)
        operation = round_mx if use_native(x) else reference.round_mx
        return operation(x, element).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def round_mxfp4(x: Tensor) -> Tensor:
    """The values that `x: [..., 32 n]` has once it is stored as MXFP4."""
    return run(_Round, x, E2M1)


def round_mxfp8(x: Tensor) -> Tensor:
    """The values that `x: [..., 32 n]` has once it is stored as MXFP8."""
    return run(_Round, x, E4M3)
