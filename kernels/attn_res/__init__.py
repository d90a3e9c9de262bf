"""The AttnRes mix: Σ softmax_i(w · RMSNorm(source_i)) source_i."""

from collections.abc import Sequence

from torch import Tensor

from k3.kernels.attn_res import cpu, reference
from k3.kernels.dispatch import use_native


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    """sources: each [tokens, d], w: [d] -> [tokens, d] in fp32."""
    operation = cpu.attn_res if use_native(w) else reference.attn_res
    return operation(sources, w, eps)
