"""All experts' products in one launch. The host never learns how many rows each has."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import activation_dtype, padded, product, program, read, write
from k3.kernels.native import run


@triton.jit
def _product(
    a: tl.tensor, weight: tl.tensor, c: tl.tensor,
    offsets: tl.tensor, owners: tl.tensor, ends: tl.tensor, groups: tl.int64,
    N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """c[rows, N] = a[rows, K] weight[group], which is [K, N], or if TRANSPOSED [N, K]."""
    tile, across = program(0) // tl.cdiv(N, COLUMNS), program(0) % tl.cdiv(N, COLUMNS)
    group = tl.load(owners + tile)
    if group == groups:
        return
    start, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    first_tile = tl.load(ends + group) - tl.cdiv(end - start, ROWS)
    rows = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)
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
    ends = ((offsets.diff() + blocks["ROWS"] - 1) // blocks["ROWS"]).cumsum(0)
    most = rows // blocks["ROWS"] + min(rows, groups)
    owners = torch.searchsorted(ends, torch.arange(most, device=a.device), right=True)
    c = a.new_empty(rows, n)
    _product[most * triton.cdiv(n, blocks["COLUMNS"]),](
        a, weight, c, offsets, owners, ends, groups, n, k, transposed, **blocks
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
    return run(_GroupedLinear, x, weight.contiguous(), offsets.to(x.device))
