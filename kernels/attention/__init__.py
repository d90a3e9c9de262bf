"""Softmax attention over packed sequences, and over a cache of latents."""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.attention import reference
from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, heads, _), sequences = q.shape, cu_seqlens.shape[0] - 1
        ctx.sizes = (sequences, *q.shape[1:], v.shape[2], causal)
        o, lse = q.new_empty(tokens, heads, v.shape[2]), q.new_empty(tokens, heads)
        largest = q.new_empty(sequences, heads)
        call("attention_forward", *ctx.sizes, cu_seqlens, cu_keys, q, k, v, o, lse, largest)
        ctx.save_for_backward(cu_seqlens, cu_keys, q, k, v, o, lse)
        largest = largest.amax(0)
        ctx.mark_non_differentiable(largest)
        return o, lse, largest

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(saved[2]), *map(torch.zeros_like, saved[3:5])
        call("attention_backward", *ctx.sizes, *saved, dense(do), dense(dlse), dq, dk, dv)
        return dq, dk, dv, None, None, None


def attention_cpu(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    function: type[torch.autograd.Function] = _Attention
    o, lse, largest = function.apply(dense(q), dense(k), dense(v), cu_seqlens, cu_keys, causal)
    return o, lse, largest


def latent_attention_cpu(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, starts: Tensor, past: Tensor
) -> Tensor:
    o = q.new_empty(*q.shape[:2], rank, dtype=torch.float32)
    sizes = (starts.shape[0], *q.shape[1:], rank)
    call("latent_attention", *sizes, cu_seqlens, starts, past, dense(q), dense(latents), o)
    return o


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_keys: Tensor | None = None,
    *,
    causal: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """q (already scaled): [queries, heads, d_k], k: [keys, heads, d_k], v: [keys, heads, d_v].

    Returns, in fp32, the output [queries, heads, d_v], the logits' log-sum-exp [queries, heads]
    and, without a gradient, each head's largest logit [heads].

    With `cu_keys` a sequence has its own number of keys, and if `causal` its last query meets its
    last key. A query that sees no key has the output 0 and the log-sum-exp −∞.
    """
    arguments = (q, k, v, cu_seqlens, cu_seqlens if cu_keys is None else cu_keys, causal)
    if use_native(q):
        return attention_cpu(*arguments)
    if use_triton(q):
        from k3.kernels.attention import gpu

        return gpu.attention(*arguments)
    return reference.attention(*arguments)


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, starts: Tensor, past: Tensor
) -> Tensor:
    """q (scaled): [tokens, heads, d], latents: [slots, d] -> [tokens, heads, rank].

    Sequence `i`'s latents begin at `starts[i]`: those of `past[i]` earlier tokens, then its own.
    A latent is every head's key, and its first `rank` channels the value. For inference only.
    """
    if use_native(q):
        return latent_attention_cpu(q, latents, rank, cu_seqlens, starts, past)
    if use_triton(q):
        from k3.kernels.attention import gpu as gpu_latent

        return gpu_latent.latent_attention(q, latents, rank, cu_seqlens, starts, past)
    return reference.latent_attention(q, latents, rank, cu_seqlens, starts, past)
