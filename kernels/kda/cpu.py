from typing import Any

import torch
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.native import call, dense, run

WIDEST = 128
"""The largest d_v for which cpu.cpp is instantiated."""


class _KDA(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cu_seqlens: Tensor, carry: Carry | None, *inputs: Tensor) -> Tensor:
        q, _, v, _, _ = inputs
        ctx.save_for_backward(cu_seqlens, *inputs)
        ctx.sizes = (cu_seqlens.shape[0] - 1, *q.shape[1:], v.shape[2])
        ctx.carried = carry is not None
        o = torch.empty_like(v)
        memory = (carry.buffer, carry.rows, carry.update) if carry else (None, None, False)
        call("kda_forward", *ctx.sizes, cu_seqlens, *inputs, *memory, o)
        return o

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.carried:
            raise RuntimeError("a carried state is for inference only")
        cu_seqlens, *inputs = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in inputs]
        call("kda_backward", *ctx.sizes, cu_seqlens, *inputs, dense(do), *gradients)
        return None, None, *gradients


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    carry: Carry | None,
) -> Tensor:
    return run(_KDA, cu_seqlens, carry, *map(dense, (q, k, v, g, beta)))
