"""All experts' products in one launch. The host never learns how many rows each has."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import activation_dtype, padded, product, program, read, write
from k3.kernels.native import run


def most_tiles(rows: int, groups: int, size: int) -> int:
    """That the groups' rows can make, however they are shared out."""
    return rows // size + min(rows, groups)


@triton.jit
def group_tile(
    tile: tl.tensor, offsets: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's group, its first row, and the group's end. A spare tile starts past that end."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    starts = tl.load(offsets + groups, groups < GROUPS, other=0)
    loads = tl.load(offsets + groups + 1, groups < GROUPS, other=0) - starts
    tiles = tl.cdiv(loads.to(tl.int32), ROWS)
    before = (tl.cumsum(tiles, 0) <= tile) & (groups < GROUPS - 1)
    group, skipped = tl.sum(before.to(tl.int64)), tl.sum(tl.where(before, tiles, 0))
    return group, tl.load(offsets + group) + (tile - skipped) * ROWS, tl.load(offsets + group + 1)


@triton.jit
def _product(
    a: tl.tensor, weight: tl.tensor, c: tl.tensor, offsets: tl.tensor,
    GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """c[rows, N] = a[rows, K] weight[group], which is [K, N], or if TRANSPOSED [N, K]."""
    tile, across = program(0) // tl.cdiv(N, COLUMNS), program(0) % tl.cdiv(N, COLUMNS)
    group, start, end = group_tile(tile, offsets, GROUPS, ROWS)
    if start >= end:
        return
    rows = start + tl.arange(0, ROWS)
    columns = across * COLUMNS + tl.arange(0, COLUMNS)
    weight += group * N * K
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, K, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        if TRANSPOSED:
            b = tl.trans(read(weight, columns, columns < N, depth, K))
        else:
            b = read(weight, depth, depth < K, columns, N)
        total += product(read(a, rows, rows < end, depth, K), b, a.dtype.element_ty)
    write(c, rows, rows < end, columns, N, total)


@triton.jit
def _outer(
    dy: tl.tensor, x: tl.tensor, dweight: tl.tensor, offsets: tl.tensor,
    M: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """dweight[group, M, N] = dy[rows of the group, M]ᵀ x[rows of the group, N]."""
    outputs = program(0) // tl.cdiv(N, COLUMNS) * ROWS + tl.arange(0, ROWS)
    inputs = program(0) % tl.cdiv(N, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(offsets + program(1) + 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.load(offsets + program(1)), end, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        left = tl.trans(read(dy, rows, rows < end, outputs, M))
        total += product(left, read(x, rows, rows < end, inputs, N), x.dtype.element_ty)
    write(dweight + program(1) * M * N, outputs, outputs < M, inputs, N, total)


def _blocks(rows: int, columns: int, dtype: torch.dtype) -> dict[str, int]:
    sizes = {"ROWS": min(128, padded(rows)), "COLUMNS": min(128, padded(columns))}
    warps = 8 if min(sizes.values()) == 128 else 4
    return sizes | {"DEPTH": 128 // dtype.itemsize, "num_warps": warps, "num_stages": 3}


def _grouped(a: Tensor, weight: Tensor, offsets: Tensor, *, transposed: bool) -> Tensor:
    (rows, k), groups, n = a.shape, len(weight), weight.shape[1 if transposed else 2]
    blocks = _blocks(2 * rows // groups, n, a.dtype)
    c = a.new_empty(rows, n)
    _product[most_tiles(rows, groups, blocks["ROWS"]) * triton.cdiv(n, blocks["COLUMNS"]),](
        a, weight, c, offsets, groups, n, k, transposed, **blocks
    )
    return c


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        # The master weights are saved, not their rounded copy, which would stay until backward.
        ctx.save_for_backward(x, weight, offsets)
        return _grouped(x, weight.to(x.dtype), offsets, transposed=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, offsets = ctx.saved_tensors
        dy, dx, dweight = dy.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            dx = _grouped(dy, weight.to(x.dtype), offsets, transposed=False)
        if ctx.needs_input_grad[1]:
            (groups, m, n), dweight = weight.shape, torch.empty_like(weight)
            blocks = _blocks(m, n, x.dtype)
            tiles = triton.cdiv(m, blocks["ROWS"]) * triton.cdiv(n, blocks["COLUMNS"])
            _outer[tiles, groups](dy, x, dweight, offsets, m, n, **blocks)
        return dx, dweight, None


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    x = x.to(activation_dtype(x)).contiguous()
    return run(_GroupedLinear, x, weight.contiguous(), offsets.to(x.device, non_blocking=True))
