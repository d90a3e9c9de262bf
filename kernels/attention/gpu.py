"""Attention in Triton, over packed sequences and over cached latents.

K3's keys are 192 wide, so a key is read as two powers of two, FRONT and BACK, not padded to 256.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.launch import (
    activation_dtype,
    on_device,
    padded,
    product,
    program,
    read,
    tile_span,
    tiles_of,
    write,
)

# FlashAttention-2 over packed sequences. Its running maximum is the largest logit already.


@triton.jit
def _halves(
    x: tl.tensor, rows: tl.tensor, inside: tl.tensor,
    D: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    front = read(x, rows, inside, tl.arange(0, FRONT), D)
    return front, read(x, rows, inside, FRONT + tl.arange(0, BACK), D)


@triton.jit
def _write_halves(
    x: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
    front: tl.tensor,
    back: tl.tensor,
) -> None:
    write(x, rows, inside, tl.arange(0, front.shape[1]), D, front)
    write(x, rows, inside, tl.arange(0, back.shape[1]) + front.shape[1], D, back)


@triton.jit
def logits_of(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    front = product(a[0], tl.trans(b[0]), a[0].dtype)
    return front + product(a[1], tl.trans(b[1]), a[0].dtype)


@triton.jit
def absorb(
    logits: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, out: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax."""
    higher = tl.maximum(top, tl.max(logits, 1))
    level = tl.where(higher == -float("inf"), 0.0, higher)
    weights, kept = tl.exp(logits - level[:, None]), tl.exp(top - level)
    out = out * kept[:, None] + product(weights, values, values.dtype)
    return higher, total * kept + tl.sum(weights, 1), out


@triton.jit
def _forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, o: tl.tensor, lse: tl.tensor, largest: tl.tensor,
    cu_keys: tl.tensor, cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    CAUSAL: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, _, end, first = tile_span(program(0), cu_seqlens, owners, firsts, QUERIES)
    key_start, key_end = tl.load(cu_keys + sequence), tl.load(cu_keys + sequence + 1)
    queries, columns = first + tl.arange(0, QUERIES), tl.arange(0, VALUE)
    rows, inside = queries * H + program(1), queries < end
    query = _halves(q, rows, inside, DK, FRONT, BACK)
    reach = _reach(queries, end, key_end, CAUSAL)
    top, total = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, VALUE], tl.float32)
    for first_key in range(key_start, tl.max(reach), KEYS):
        keys = first_key + tl.arange(0, KEYS)
        places, present = keys * H + program(1), keys < key_end
        logits = logits_of(query, _halves(k, places, present, DK, FRONT, BACK))
        logits = tl.where(keys[None, :] < reach[:, None], logits, -float("inf"))
        top, total, out = absorb(logits, read(v, places, present, columns, DV), top, total, out)
    total = tl.where(total > 0, total, 1.0)
    write(o, rows, inside, columns, DV, out / total[:, None])
    tl.store(lse + rows, top + tl.log(total), inside)
    tl.store(largest + program(0) * H + program(1), tl.max(tl.where(inside, top, -float("inf"))))


@triton.jit
def _reach(
    queries: tl.tensor, end: tl.tensor, key_end: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Each query sees the keys before this one."""
    return key_end - tl.maximum(end - 1 - queries, 0) * CAUSAL


@triton.jit
def _dlogits(
    query: tl.tuple, key: tl.tuple, value: tl.tensor, dout: tl.tensor, visible: tl.tensor,
    lse: tl.tensor, mean: tl.tensor, rows: tl.tensor, inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The attention's weights [queries, keys], and the gradient of their logits."""
    logits = logits_of(query, key) - tl.load(lse + rows, inside, other=0.0)[:, None]
    weights = tl.exp(tl.where(visible & inside[:, None], logits, -float("inf")))
    dweights = product(dout, tl.trans(value), value.dtype)
    return weights, weights * (dweights - tl.load(mean + rows, inside, other=0.0)[:, None])


@triton.jit
def _dqueries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, mean: tl.tensor, do: tl.tensor,
    dq: tl.tensor, cu_keys: tl.tensor, cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    CAUSAL: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, _, end, first = tile_span(program(0), cu_seqlens, owners, firsts, QUERIES)
    key_start, key_end = tl.load(cu_keys + sequence), tl.load(cu_keys + sequence + 1)
    queries, columns = first + tl.arange(0, QUERIES), tl.arange(0, VALUE)
    rows, inside = queries * H + program(1), queries < end
    query, dout = _halves(q, rows, inside, DK, FRONT, BACK), read(do, rows, inside, columns, DV)
    reach = _reach(queries, end, key_end, CAUSAL)
    front, back = tl.zeros([QUERIES, FRONT], tl.float32), tl.zeros([QUERIES, BACK], tl.float32)
    for first_key in range(key_start, tl.max(reach), KEYS):
        keys = first_key + tl.arange(0, KEYS)
        places, present = keys * H + program(1), keys < key_end
        key = _halves(k, places, present, DK, FRONT, BACK)
        value, visible = read(v, places, present, columns, DV), keys[None, :] < reach[:, None]
        d = _dlogits(query, key, value, dout, visible, lse, mean, rows, inside)[1]
        front += product(d, key[0], value.dtype)
        back += product(d, key[1], value.dtype)
    _write_halves(dq, rows, inside, DK, front, back)


@triton.jit
def _dkeys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, mean: tl.tensor, do: tl.tensor,
    dk: tl.tensor, dv: tl.tensor,
    cu_seqlens: tl.tensor, cu_keys: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    CAUSAL: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, _, key_end, first_key = tile_span(program(0), cu_keys, owners, firsts, KEYS)
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    keys, columns = first_key + tl.arange(0, KEYS), tl.arange(0, VALUE)
    places, present = keys * H + program(1), keys < key_end
    key, value = (
        _halves(k, places, present, DK, FRONT, BACK),
        read(v, places, present, columns, DV),
    )
    front, back = tl.zeros([KEYS, FRONT], tl.float32), tl.zeros([KEYS, BACK], tl.float32)
    dvalue = tl.zeros([KEYS, VALUE], tl.float32)
    if CAUSAL:
        start = tl.maximum(start, end - (key_end - first_key))
    for first in range(start, end, QUERIES):
        queries = first + tl.arange(0, QUERIES)
        rows, inside = queries * H + program(1), queries < end
        query = _halves(q, rows, inside, DK, FRONT, BACK)
        dout = read(do, rows, inside, columns, DV)
        visible = keys[None, :] < _reach(queries, end, key_end, CAUSAL)[:, None]
        weights, d = _dlogits(query, key, value, dout, visible, lse, mean, rows, inside)
        dvalue += product(tl.trans(weights), dout, value.dtype)
        front += product(tl.trans(d), query[0], value.dtype)
        back += product(tl.trans(d), query[1], value.dtype)
    _write_halves(dk, places, present, DK, front, back)
    write(dv, places, present, columns, DV, dvalue)


def halves(width: int) -> tuple[int, int]:
    front = max(16, padded(width) // 2)
    return front, padded(width - front) if width > front else 16


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, heads, dk), dv, wide = q.shape, v.shape[2], 256 // q.dtype.itemsize
        ctx.shape = (int(causal), heads, dk, dv, *halves(dk), padded(dv))
        count, *tables = tiles_of(cu_seqlens, wide, q.device)
        key_starts = tiles_of(cu_keys, wide // 2, q.device).cu_seqlens
        o = q.new_empty(tokens, heads, dv, dtype=torch.float32)
        lse, largest = o.new_empty(tokens, heads), o.new_empty(count, heads)
        _forward[count, heads](
            q, k, v, o, lse, largest, key_starts, *tables, *ctx.shape, wide, wide // 2,
            num_warps=8, num_stages=2,
        )  # fmt: skip
        ctx.save_for_backward(q, k, v, o, lse, cu_seqlens, cu_keys)
        largest = F.pad(largest, (0, 0, 0, 1), value=-torch.inf).amax(0)
        ctx.mark_non_differentiable(largest)
        return o, lse, largest

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse, cu_seqlens, cu_keys = ctx.saved_tensors
        heads, held = q.shape[1], 128 // q.dtype.itemsize
        mean = ((do * o).sum(-1) - dlse).contiguous()
        given = (q, k, v, lse, mean, do.to(q.dtype).contiguous())
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        queries, keys = (tiles_of(cu, held, q.device) for cu in (cu_seqlens, cu_keys))
        _dqueries[queries.total, heads](
            *given, dq, keys.cu_seqlens, *queries[1:], *ctx.shape, held, held // 2, num_stages=2
        )
        _dkeys[keys.total, heads](
            *given, dk, dv, queries.cu_seqlens, *keys[1:], *ctx.shape, held // 2, held,
            num_warps=8, num_stages=2,
        )  # fmt: skip
        return dq, dk, dv, None, None, None


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    function: type[torch.autograd.Function] = _Attention
    inputs = (x.to(activation_dtype(q)).contiguous() for x in (q, k, v))
    o, lse, largest = function.apply(*inputs, cu_seqlens, cu_keys, causal)
    return o, lse, largest


# Attention over cached latents. All heads read the same ones, so they are the product's rows.

HEADS = 16


@triton.jit
def _latent_halves(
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
    query = _latent_halves(q, token * H + heads, heads < H, D, RANK, FRONT, BACK)
    oldest = tl.load(starts + sequence)
    end = oldest + tl.load(past + sequence) + token - start + 1
    top, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    out = tl.zeros([HEADS, FRONT], tl.float32)
    for first in range(oldest, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        key = _latent_halves(latents, keys, keys < end, D, RANK, FRONT, BACK)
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
