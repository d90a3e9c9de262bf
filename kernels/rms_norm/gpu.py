from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import activation_dtype, by_rows, program, read, write
from k3.kernels.native import run

PROGRAMS = 1024
"""The most in a backward pass; each has its own partial sum of the weight's gradient."""


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, y: tl.tensor, count: tl.int64, eps: float,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = rows < count
    values = read(x, rows, inside, columns, N).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / N + eps)
    values *= tl.load(weight + columns, columns < N, other=0.0)[None, :]
    if gate is not None:
        values *= tl.sigmoid(read(gate, rows, inside, columns, N).to(tl.float32))
    write(y, rows, inside, columns, N, values)


@triton.jit
def _backward(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, dy: tl.tensor,
    dx: tl.tensor, dweight: tl.tensor, dgate: tl.tensor, count: tl.int64, eps: float,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    w = tl.load(weight + columns, columns < N, other=0.0)[None, :]
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(program(0) * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        rows = first + tl.arange(0, ROWS)
        inside = rows < count
        unit = read(x, rows, inside, columns, N).to(tl.float32)
        scale = tl.rsqrt(tl.sum(unit * unit, 1, keep_dims=True) / N + eps)
        unit *= scale
        d = read(dy, rows, inside, columns, N).to(tl.float32)
        if gate is not None:
            opened = tl.sigmoid(read(gate, rows, inside, columns, N).to(tl.float32))
            d *= opened
            write(dgate, rows, inside, columns, N, d * (1 - opened) * unit * w)
        sums += d * unit
        d *= w
        along = tl.sum(d * unit, 1, keep_dims=True) / N
        write(dx, rows, inside, columns, N, scale * (d - along * unit))
    tl.store(dweight + program(0) * N + columns, tl.sum(sums, 0), columns < N)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        count, shape = x.numel() // len(weight), by_rows(len(weight))
        ctx.sizes = (count, float(eps))
        y = torch.empty_like(x, dtype=activation_dtype(x))
        _forward[triton.cdiv(count, shape["ROWS"]),](x, weight, gate, y, *ctx.sizes, **shape)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        shape = by_rows(len(weight))
        programs = min(PROGRAMS, triton.cdiv(ctx.sizes[0], shape["ROWS"]))
        dx, dweight = torch.empty_like(x), x.new_empty(programs, len(weight), dtype=torch.float32)
        dgate = None if gate is None else torch.empty_like(gate)
        gradients = (dy.contiguous(), dx, dweight, dgate)
        _backward[programs,](x, weight, gate, *gradients, *ctx.sizes, **shape)
        return dx, dweight.sum(0), None, dgate


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    return run(_RMSNorm, x.contiguous(), weight, eps, None if gate is None else gate.contiguous())
