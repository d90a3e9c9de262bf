from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.launch import on_device, program, read, tile_span, tiles_of, write
from k3.kernels.native import run

TOKENS, DECODED_TOKENS, CHANNELS = 32, 2, 64


@triton.jit
def _tap(weight: tl.tensor, columns: tl.tensor, tap: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    return tl.load(weight + tap * N + columns, columns < N, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _convolve(
    x: tl.tensor, weight: tl.tensor, window: tl.tensor, tokens: tl.tensor, start: tl.tensor,
    end: tl.tensor, columns: tl.tensor, TAPS: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([tokens.shape[0], columns.shape[0]], tl.float32)
    for tap in tl.static_range(TAPS):
        source = tokens + (tap - TAPS + 1)
        values = read(x, source, (source >= start) & (tokens < end), columns, N).to(tl.float32)
        if window is not None:
            values += read(window, source - start + (TAPS - 1), source < start, columns, N)
        total += values * _tap(weight, columns, tap, N)
    return total


@triton.jit
def _forward(
    x: tl.tensor, weight: tl.tensor, windows: tl.tensor, rows: tl.tensor, y: tl.tensor,
    cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    TAPS: tl.constexpr, N: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, start, end, first = tile_span(program(0), cu_seqlens, owners, firsts, TOKENS)
    tokens, columns = first + tl.arange(0, TOKENS), program(1) * CHANNELS + tl.arange(0, CHANNELS)
    if windows is not None:
        windows += tl.load(rows + sequence) * (TAPS - 1) * N
    total = _convolve(x, weight, windows, tokens, start, end, columns, TAPS, N)
    write(y, tokens, tokens < end, columns, N, total * tl.sigmoid(total))


@triton.jit
def _slide(
    x: tl.tensor, windows: tl.tensor, rows: tl.tensor, cu_seqlens: tl.tensor,
    TAPS: tl.constexpr, N: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves each sequence's last inputs in its window, which no other program touches."""
    start, end = tl.load(cu_seqlens + program(0)), tl.load(cu_seqlens + program(0) + 1)
    columns = program(1) * CHANNELS + tl.arange(0, CHANNELS)
    windows += tl.load(rows + program(0)) * (TAPS - 1) * N + columns
    for place in tl.static_range(TAPS - 1):
        source = tl.zeros_like(columns) + end + (place - TAPS + 1)
        fresh = tl.load(x + source * N + columns, (columns < N) & (source >= start), other=0.0)
        old = tl.load(
            windows + (end - start + place) * N, (columns < N) & (source < start), other=0.0
        )
        tl.debug_barrier()
        tl.store(windows + place * N, old + fresh.to(tl.float32), columns < N)


@triton.jit
def _backward(
    x: tl.tensor, weight: tl.tensor, dy: tl.tensor, dx: tl.tensor, dweight: tl.tensor,
    cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    TAPS: tl.constexpr, N: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Each input meets the outputs of the next TAPS tokens, which are computed again."""
    _, start, end, first = tile_span(program(0), cu_seqlens, owners, firsts, TOKENS)
    tokens, columns = first + tl.arange(0, TOKENS), program(1) * CHANNELS + tl.arange(0, CHANNELS)
    own = read(x, tokens, tokens < end, columns, N).to(tl.float32)
    down = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        later = tokens + (TAPS - 1 - tap)
        total = _convolve(x, weight, None, later, start, end, columns, TAPS, N)
        opened = tl.sigmoid(total)
        d = read(dy, later, later < end, columns, N) * opened * (1 + total * (1 - opened))
        down += d * _tap(weight, columns, tap, N)
        tl.store(dweight + (program(0) * TAPS + tap) * N + columns, tl.sum(d * own, 0), columns < N)
    write(dx, tokens, tokens < end, columns, N, down)


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, cu_seqlens: Tensor, carry: Carry | None
    ) -> Tensor:
        ctx.save_for_backward(x, taps, cu_seqlens)
        ctx.carried = carry is not None
        sequences, across = len(cu_seqlens) - 1, triton.cdiv(x.shape[1], CHANNELS)
        size = DECODED_TOKENS if len(x) <= 4 * sequences else TOKENS
        count, *tables = tiles_of(cu_seqlens, size, x.device)
        memory = (carry.buffer, on_device(carry.rows, x.device)) if carry else (None, None)
        y = torch.empty_like(x)
        _forward[count, across](x, taps, *memory, y, *tables, *taps.shape, size, CHANNELS)
        if carry and carry.update:
            _slide[sequences, across](x, *memory, tables[0], *taps.shape, CHANNELS)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.carried:
            raise RuntimeError("a carried window is for inference only")
        x, taps, cu_seqlens = ctx.saved_tensors
        count, *tables = tiles_of(cu_seqlens, TOKENS, x.device)
        dx, dtaps = torch.empty_like(x), x.new_empty(count, *taps.shape, dtype=torch.float32)
        _backward[count, triton.cdiv(x.shape[1], CHANNELS)](
            x, taps, dy.contiguous(), dx, dtaps, *tables, *taps.shape, TOKENS, CHANNELS
        )
        return dx, dtaps.sum(0), None, None


def short_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None) -> Tensor:
    return run(_ShortConv, x.contiguous(), weight.T.contiguous(), cu_seqlens, carry)
