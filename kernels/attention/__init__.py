"""Softmax attention over packed sequences, and over a cache of latents."""

from torch import Tensor

from k3.kernels.attention import cpu, reference
from k3.kernels.dispatch import use_native, use_triton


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
        return cpu.attention(*arguments)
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
        return cpu.latent_attention(q, latents, rank, cu_seqlens, starts, past)
    if use_triton(q):
        from k3.kernels.attention import gpu_latent

        return gpu_latent.latent_attention(q, latents, rank, cu_seqlens, starts, past)
    return reference.latent_attention(q, latents, rank, cu_seqlens, starts, past)
