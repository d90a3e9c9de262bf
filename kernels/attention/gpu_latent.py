"""Attention over cached latents. All heads read the same ones, so they are the product's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.attention.gpu import absorb, logits_of
from k3.kernels.launch import on_device, padded, program, read, tile_span, tiles_of, write

HEADS = 16


@triton.jit
def _halves(
    x: tl.tensor, rows: tl.tensor, inside: tl.tensor,
    D: tl.constexpr, RANK: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The part that is also the value, and the shared key."""
    columns = tl.arange(0, FRONT)
    front = read(x, rows, inside, columns, D)
    if RANK < FRONT:
        front = tl.where(columns[None, :] < RANK, front, tl.zeros_like(front))
    return front, read(x, rows, inside, RANK + tl.arange(0, BACK), D)


@triton.jit
def _attend(
    q: tl.tensor, latents: tl.tensor, o: tl.tensor, starts: tl.tensor, past: tl.tensor,
    cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, start, _, token = tile_span(program(0), cu_seqlens, owners, firsts, 1)
    heads = program(1) * HEADS + tl.arange(0, HEADS)
    query = _halves(q, token * H + heads, heads < H, D, RANK, FRONT, BACK)
    oldest = tl.load(starts + sequence)
    end = oldest + tl.load(past + sequence) + token - start + 1
    top, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    out = tl.zeros([HEADS, FRONT], tl.float32)
    for first in range(oldest, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        key = _halves(latents, keys, keys < end, D, RANK, FRONT, BACK)
        logits = tl.where((keys < end)[None, :], logits_of(query, key), -float("inf"))
        top, total, out = absorb(logits, key[0], top, total, out)
    write(o, token * H + heads, heads < H, tl.arange(0, FRONT), RANK, out / total[:, None])


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, starts: Tensor, past: Tensor
) -> Tensor:
    tokens, heads, width = q.shape
    o = q.new_empty(tokens, heads, rank, dtype=torch.float32)
    _attend[tokens, triton.cdiv(heads, HEADS)](
        q.to(latents.dtype).contiguous(), latents.contiguous(), o,
        on_device(starts, q.device), on_device(past, q.device),
        *tiles_of(cu_seqlens, 1, q.device)[1:],
        heads, width, rank, padded(rank), padded(width - rank), HEADS, 64 // latents.dtype.itemsize,
        num_stages=2,
    )  # fmt: skip
    return o
