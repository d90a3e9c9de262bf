from typing import Any

import torch
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.kda.gate import DecayGate
from k3.kernels.native import call, dense

WIDEST = 128
"""The largest d_v for which cpu.cpp is instantiated."""


def _sizes(cu_seqlens: Tensor, q: Tensor, v: Tensor, bound: float) -> tuple[float, ...]:
    return cu_seqlens.shape[0] - 1, *q.shape[1:], v.shape[2], bound


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, beta: Tensor, gate: DecayGate
) -> tuple[float, list[Tensor]]:
    """The kernel takes a bound of 0 to mean that it is given the log-decay itself."""
    z = z if gate.bound else gate.log_decay(z)
    return float(gate.bound or 0), [dense(x) for x in (q, k, v, z, beta, gate.log_rate, gate.bias)]


class _KDA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cu_seqlens: Tensor,
        bound: float,
        start: Tensor | None,
        ends: bool,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        q, _, v = inputs[:3]
        ctx.save_for_backward(cu_seqlens, *inputs, start)
        ctx.sizes = _sizes(cu_seqlens, q, v, bound)
        o, end = torch.empty_like(v), v.new_empty(ctx.sizes[:4]) if ends else None
        call("kda_forward", *ctx.sizes, cu_seqlens, *inputs, None, start, end, o)
        return o, end

    @staticmethod
    def backward(ctx: Any, do: Tensor, dend: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *inputs, start = saved = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in inputs[:5]]
        drate, dbias = inputs[0].new_zeros(2, *ctx.sizes[:3])
        dstart = None if start is None else torch.empty_like(start)
        given = (dense(do), None if dend is None else dense(dend))
        call("kda_backward", *ctx.sizes, *saved, *given, *gradients, drate, dbias, dstart)
        return None, None, dstart, None, *gradients, drate.sum((0, 2)), dbias.sum(0).flatten()


_FUNCTION: type[torch.autograd.Function] = _KDA


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    carry: Carry | None,
) -> Tensor:
    bound, inputs = _inputs(q, k, v, z, beta, gate)
    if carry is None:
        o: Tensor = _FUNCTION.apply(cu_seqlens, bound, None, False, *inputs)[0]
        return o
    o = torch.empty_like(inputs[2])
    states = (carry.rows, carry.buffer, carry.buffer if carry.update else None)
    call("kda_forward", *_sizes(cu_seqlens, q, v, bound), cu_seqlens, *inputs, *states, o)
    return o


def kda_with_state(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    start: Tensor | None,
) -> tuple[Tensor, Tensor]:
    bound, inputs = _inputs(q, k, v, z, beta, gate)
    o, end = _FUNCTION.apply(
        cu_seqlens, bound, None if start is None else dense(start), True, *inputs
    )
    return o, end
