from typing import Any

import torch
from torch import Tensor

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


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    function: type[torch.autograd.Function] = _Attention
    o, lse, largest = function.apply(dense(q), dense(k), dense(v), cu_seqlens, cu_keys, causal)
    return o, lse, largest


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, starts: Tensor, past: Tensor
) -> Tensor:
    o = q.new_empty(*q.shape[:2], rank, dtype=torch.float32)
    sizes = (starts.shape[0], *q.shape[1:], rank)
    call("latent_attention", *sizes, cu_seqlens, starts, past, dense(q), dense(latents), o)
    return o
