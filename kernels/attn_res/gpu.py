"""An online softmax reads each source once, in either direction."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import by_rows, program, read, write
from k3.kernels.native import run

PROGRAMS = 1024


@triton.jit
def _score(x: tl.tensor, w: tl.tensor, eps: float, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps)
    return tl.sum(x * w, 1, keep_dims=True) * scale, scale


@triton.jit
def _forward(
    sources: tl.tuple, query: tl.tensor, y: tl.tensor, lse: tl.tensor, count: tl.int64, eps: float,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = rows < count
    w = tl.load(query + columns, columns < N, other=0.0)[None, :]
    top, total = tl.full([ROWS, 1], -float("inf"), tl.float32), tl.zeros([ROWS, 1], tl.float32)
    mixed = tl.zeros([ROWS, BLOCK], tl.float32)
    for i in tl.static_range(len(sources)):
        x = read(sources[i], rows, inside, columns, N).to(tl.float32)
        score, _ = _score(x, w, eps, N)
        higher = tl.maximum(top, score)
        kept, weight = tl.exp(top - higher), tl.exp(score - higher)
        mixed, total, top = mixed * kept + x * weight, total * kept + weight, higher
    write(y, rows, inside, columns, N, mixed / total)
    tl.store(lse + rows[:, None], top + tl.log(total), inside[:, None])


@triton.jit
def _backward(
    sources: tl.tuple, query: tl.tensor, y: tl.tensor, lse: tl.tensor, dy: tl.tensor,
    dsources: tl.tuple, dquery: tl.tensor, count: tl.int64, eps: float,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    w = tl.load(query + columns, columns < N, other=0.0)[None, :]
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(program(0) * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        rows = first + tl.arange(0, ROWS)
        inside = rows < count
        d = read(dy, rows, inside, columns, N).to(tl.float32)
        mean = tl.sum(d * read(y, rows, inside, columns, N), 1, keep_dims=True)
        normalizer = tl.load(lse + rows[:, None], inside[:, None], other=0.0)
        for i in tl.static_range(len(sources)):
            x = read(sources[i], rows, inside, columns, N).to(tl.float32)
            score, scale = _score(x, w, eps, N)
            weight = tl.exp(score - normalizer)
            pull = weight * (tl.sum(d * x, 1, keep_dims=True) - mean) * scale
            dx = weight * d + pull * (w - score * scale / N * x)
            write(dsources[i], rows, inside, columns, N, dx)
            sums += pull * x
    tl.store(dquery + program(0) * N + columns, tl.sum(sums, 0), columns < N)


class _AttnRes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: Tensor, eps: float, *sources: Tensor) -> Tensor:
        count, shape = len(sources[0]), by_rows(len(w))
        ctx.sizes = (count, float(eps))
        y = torch.empty_like(sources[0], dtype=torch.float32)
        lse = y.new_empty(count)
        _forward[triton.cdiv(count, shape["ROWS"]),](sources, w, y, lse, *ctx.sizes, **shape)
        ctx.save_for_backward(w, y, lse, *sources)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        w, y, lse, *sources = ctx.saved_tensors
        shape = by_rows(len(w))
        shape["num_warps"] = min(8, shape["num_warps"])  # With 16, a thread has too few registers.
        programs = min(PROGRAMS, triton.cdiv(len(y), shape["ROWS"]))
        dsources, dw = tuple(map(torch.empty_like, sources)), y.new_empty(programs, len(w))
        gradients = (dy.contiguous(), dsources, dw)
        _backward[programs,](tuple(sources), w, y, lse, *gradients, *ctx.sizes, **shape)
        return dw.sum(0), None, *dsources


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    return run(_AttnRes, w.contiguous(), eps, *(source.contiguous() for source in sources))
