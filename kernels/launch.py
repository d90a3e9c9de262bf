"""What the Triton kernels share.

Every index that grows with the tokens is 64 bits wide from its source, a program's id or one of
these tables: a million tokens of K3's width pass 2³² elements.
"""

import functools
import os
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.transfer import upload

# Triton is about to stop fusing multiplications with additions unless it is asked to.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class Tiles(NamedTuple):
    """Each sequence cut into runs of equal length; its last may be shorter."""

    total: int
    cu_seqlens: Tensor
    owners: Tensor
    """[tiles]: each one's sequence."""
    firsts: Tensor
    """[sequences + 1]: each one's first tile."""


def tiles_of(cu_seqlens: Tensor, size: int, device: torch.device) -> Tiles:
    bounds = cu_seqlens.long().numpy()
    if (bounds[1:] - bounds[:-1] == 1).all():
        return _single_tokens(len(bounds) - 1, device)
    return _tiles(bounds.tobytes(), size, device)


def on_device(indices: Tensor, device: torch.device) -> Tensor:
    """All layers of a pass ask for the same few, which are copied once."""
    return _copied(indices.long().numpy().tobytes(), device) if indices.is_cpu else indices


@functools.cache
def _single_tokens(count: int, device: torch.device) -> Tiles:
    """A decoding step's. They are never freed, since a CUDA graph may hold their address."""
    with torch.inference_mode(False):
        steps = torch.arange(count + 1, device=device)
        return Tiles(count, steps, steps[:-1], steps)


@functools.lru_cache(maxsize=64)
def _tiles(packed: bytes, size: int, device: torch.device) -> Tiles:
    lengths = np.diff(np.frombuffer(packed, np.int64)).astype(np.int64)
    counts = -(-lengths // size)
    tables = (np.arange(len(counts)).repeat(counts), np.cumsum([0, *counts]))
    owners, firsts = (_copied(table.astype(np.int64).tobytes(), device) for table in tables)
    return Tiles(len(owners), _copied(packed, device), owners, firsts)


@functools.lru_cache(maxsize=256)
def _copied(packed: bytes, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may find it here, and save it for backward.
        return upload(torch.from_numpy(np.frombuffer(packed, np.int64).copy()), device)


def activation_dtype(x: Tensor) -> torch.dtype:
    """What the next product reads: kernels compute in fp32, and round once as they store."""
    kind = x.device.type
    cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else x.dtype


def padded(size: int) -> int:
    """A power of two that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))


def by_rows(width: int) -> dict[str, int]:
    """How a kernel that holds whole rows is launched."""
    block = padded(width)
    return {"N": width, "BLOCK": block, "ROWS": max(1, 2048 // block), "num_warps": _warps(block)}


def _warps(block: int) -> int:
    return min(16, max(4, block // 512))


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def tile_span(
    tile: tl.tensor, cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's sequence, that sequence's start and end, and the tile's first token."""
    sequence = tl.load(owners + tile)
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    return sequence, start, end, start + (tile - tl.load(firsts + sequence)) * SIZE


@triton.jit
def grid(
    rows: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of a block of a matrix that is WIDTH wide."""
    return rows[:, None] * WIDTH + columns[None, :], inside[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def read(
    matrix: tl.tensor, rows: tl.tensor, inside: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    places, mask = grid(rows, inside, columns, WIDTH)
    return tl.load(matrix + places, mask, other=0.0)


@triton.jit
def write(
    matrix: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    block: tl.tensor,
) -> None:
    places, mask = grid(rows, inside, columns, WIDTH)
    tl.store(matrix + places, block.to(matrix.dtype.element_ty), mask)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """On tensor cores, summed in fp32. Three passes give fp32 operands their full precision."""
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="tf32x3")
