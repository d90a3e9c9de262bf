"""Chunked KDA in Triton, for the bounded gate. Only the inputs are saved for the backward pass."""

from typing import Any

import torch
import triton
from torch import Tensor

from k3.kernels.kda.gate import DecayGate
from k3.kernels.kda.gpu_gradients import gradients
from k3.kernels.kda.gpu_state import CHUNK, sweep, sweep_back
from k3.kernels.kda.gpu_tile import prepare
from k3.kernels.kda.tiled import TILE
from k3.kernels.launch import activation_dtype, padded, tiles_of

COLUMNS = 64
"""Of a state, in one program. Fewer would make more programs, each reading all the keys."""


class _Layout:
    def __init__(self, q: Tensor, v: Tensor, cu_seqlens: Tensor, bound: float) -> None:
        self.bound, (self.heads, dk), dv = bound, q.shape[1:], v.shape[2]
        self.tiles = tiles_of(cu_seqlens, TILE, q.device)
        self.chunks = tiles_of(cu_seqlens, CHUNK.value, q.device)
        self.state = (self.heads, dk, dv)
        self.blocks = (padded(dk), min(COLUMNS, padded(dv)))
        self.sweeps = (len(cu_seqlens) - 1, self.heads, triton.cdiv(dv, self.blocks[1]))
        tables = (self.tiles.cu_seqlens, self.tiles.firsts, self.chunks.firsts)
        self.along = (*tables, *self.state, *self.blocks)

    def terms(self, q: Tensor, k: Tensor, *gating: Tensor) -> tuple[Tensor, ...]:
        """See `prepare`."""
        terms = (
            *(torch.empty_like(q) for _ in range(3)),
            q.new_empty(self.tiles.total, *q.shape[1:], dtype=torch.float32),
            *(q.new_empty(*q.shape[:2], TILE) for _ in range(2)),
        )
        prepare[self.tiles.total, self.heads](
            q, k, *gating, *terms, *self.tiles[1:], self.bound, *q.shape[1:], self.blocks[0]
        )
        return terms


class _KDA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: _Layout, start: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(start, *inputs)
        ctx.layout = layout
        q, k, v, z, beta, *gate = inputs
        o, end = (
            torch.empty_like(v),
            v.new_empty(layout.sweeps[0], *layout.state, dtype=torch.float32),
        )
        terms = layout.terms(q, k, z, beta, *gate)
        sweep[layout.sweeps](
            *terms, v, beta, start, o, end, None, None, *layout.along, num_stages=2
        )
        return o, end

    @staticmethod
    def backward(ctx: Any, do: Tensor, dend: Tensor) -> tuple[Tensor | None, ...]:
        (start, *inputs), layout, do = ctx.saved_tensors, ctx.layout, do.contiguous()
        q, k, v, z, beta, *gate = inputs
        terms = layout.terms(q, k, z, beta, *gate)
        u, dp, dv = (torch.empty_like(v) for _ in range(3))
        states, dstates = (v.new_empty(layout.chunks.total, *layout.state) for _ in range(2))
        dstart = None if start is None else torch.empty_like(start)
        sweep[layout.sweeps](
            *terms, v, beta, start, None, None, u, states, *layout.along, num_stages=2
        )
        sweep_back[layout.sweeps](
            *terms,
            beta,
            do,
            dend.contiguous(),
            dp,
            dv,
            dstates,
            dstart,
            *layout.along,
            num_stages=2,
        )
        dq, dk, dz, dbeta = map(torch.empty_like, (q, k, z, beta))
        dbias = torch.empty_like(terms[3])
        dlog_rate = dbias.new_empty(dbias.shape[:2])
        gradients[layout.tiles.total, layout.heads](
            *inputs, *terms[:4], u, states, do, dp, dstates, dq, dk, dz, dbeta, dlog_rate, dbias,
            *layout.tiles[1:], layout.chunks.firsts, layout.bound, *layout.state,
            layout.blocks[0], 16, num_warps=8, num_stages=1,
        )  # fmt: skip
        return None, dstart, dq, dk, dv, dz, dbeta, dlog_rate.sum(0), dbias.sum(0).flatten()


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
    assert gate.bound is not None
    function: type[torch.autograd.Function] = _KDA
    inputs = (*(x.to(activation_dtype(q)) for x in (q, k, v)), z, beta, gate.log_rate, gate.bias)
    o, end = function.apply(
        _Layout(q, v, cu_seqlens, float(gate.bound)),
        None if start is None else start.contiguous(),
        *(x.contiguous() for x in inputs),
    )
    return o, end
