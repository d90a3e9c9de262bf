"""Causal softmax attention over packed sequences, and over a cache of latents."""

from torch import Tensor

from k3.kernels.attention import cpu, reference
from k3.kernels.dispatch import use_native


def attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q (already scaled), k: [tokens, heads, d_k], v: [tokens, heads, d_v].

    Returns, in fp32, the output [tokens, heads, d_v], the logits' log-sum-exp [tokens, heads] and,
    without a gradient, each head's largest logit [heads].
    """
    operation = cpu.attention if use_native(q) else reference.attention
    return operation(q, k, v, cu_seqlens)


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, rows: Tensor, past: Tensor
) -> Tensor:
    """q (scaled): [tokens, heads, d], latents: [rows, capacity, d] -> [tokens, heads, rank].

    Sequence `i` continues row `rows[i]` after `past[i]` tokens, and its own latents are there too.
    A latent is every head's key, and its first `rank` channels the value. For inference only.
    """
    operation = cpu.latent_attention if use_native(q) else reference.latent_attention
    return operation(q, latents, rank, cu_seqlens, rows, past)
