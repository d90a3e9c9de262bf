"""Kimi Delta Attention: S ← (I − β k kᵀ) Diag(exp g) S + β k vᵀ, o = Sᵀ q."""

from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.dispatch import use_native
from k3.kernels.kda import cpu
from k3.kernels.kda.tiled import tiled


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    carry: Carry | None = None,
    *,
    bounded: bool = True,
) -> Tensor:
    """q, k, g: [tokens, heads, d_k], v: [tokens, heads, d_v], beta: [tokens, heads].

    q and k are L2-normalised here, and q is scaled by d_k^−½. `bounded` promises g ≥ −5.
    The carry is [rows, heads, d_k, d_v]. Returns [tokens, heads, d_v] in fp32.
    """
    if use_native(q) and v.shape[-1] <= cpu.WIDEST:
        return cpu.kda(q, k, v, g, beta, cu_seqlens, carry)
    start = carry.buffer[carry.rows] if carry else None
    o, end = tiled(q, k, v, g, beta, cu_seqlens, start, bounded=bounded)
    if carry and carry.update:
        carry.buffer[carry.rows] = end
    return o
