"""The AttnRes mix: Σ softmax_i(w · RMSNorm(source_i)) source_i."""

from collections.abc import Sequence

from torch import Tensor

from k3.kernels.attn_res import cpu, reference
from k3.kernels.dispatch import use_native, use_triton


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    """sources: each [tokens, d], w: [d] -> [tokens, d] in fp32."""
    if use_native(w):
        return cpu.attn_res(sources, w, eps)
    if use_triton(w):
        from k3.kernels.attn_res import gpu

        return gpu.attn_res(sources, w, eps)
    return reference.attn_res(sources, w, eps)
