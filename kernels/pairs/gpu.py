"""Each row has one writer, so a sum's order is fixed and no atomics are needed."""

import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import by_rows, program, read, write


@triton.jit
def _spread(
    x: tl.tensor, slots: tl.tensor, weights: tl.tensor, y: tl.tensor, dweights: tl.tensor,
    pairs: tl.tensor, count: tl.int64, CHOSEN: tl.constexpr,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = rows < count
    own = read(x, rows, inside, columns, N).to(tl.float32)
    for j in range(CHOSEN):
        slot = tl.load(slots + rows * CHOSEN + j, inside, other=0)
        if weights is None:
            write(pairs, slot, inside, columns, N, own)
        else:
            weight = tl.load(weights + rows * CHOSEN + j, inside, other=0.0)
            write(pairs, slot, inside, columns, N, own * weight[:, None])
            along = tl.sum(own * read(y, slot, inside, columns, N), 1)
            tl.store(dweights + rows * CHOSEN + j, along, inside)


@triton.jit
def _gather(
    pairs: tl.tensor, slots: tl.tensor, weights: tl.tensor, x: tl.tensor, count: tl.int64,
    CHOSEN: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = rows < count
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for j in range(CHOSEN):
        slot = tl.load(slots + rows * CHOSEN + j, inside, other=0)
        values = read(pairs, slot, inside, columns, N).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + rows * CHOSEN + j, inside, other=0.0)[:, None]
        total += values
    write(x, rows, inside, columns, N, total)


def spread(x: Tensor, slots: Tensor, *weighted: Tensor | None) -> Tensor:
    pairs, shape = x.new_empty((slots.numel(), x.shape[1])), by_rows(x.shape[1])
    _spread[triton.cdiv(len(x), shape["ROWS"]),](
        x.contiguous(), slots, *weighted, pairs, *slots.shape, **shape
    )
    return pairs


def gather(pairs: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    x, shape = pairs.new_empty((len(slots), pairs.shape[1])), by_rows(pairs.shape[1])
    _gather[triton.cdiv(len(x), shape["ROWS"]),](
        pairs.contiguous(), slots, weights, x, *slots.shape, **shape
    )
    return x
