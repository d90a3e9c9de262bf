"""Kimi Delta Attention: S ← (I − β k kᵀ) Diag(exp g) S + β k vᵀ, o = Sᵀ q."""

from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.dispatch import use_fla, use_native, use_triton
from k3.kernels.kda import cpu
from k3.kernels.kda.gate import DecayGate
from k3.kernels.kda.tiled import TILE, tiled
from k3.kernels.transfer import upload

__all__ = ["DecayGate", "kda", "kda_with_state"]


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    carry: Carry | None = None,
) -> Tensor:
    """q, k, z: [tokens, heads, d_k], v: [tokens, heads, d_v], beta: [tokens, heads].

    q and k are L2-normalised here, q is scaled by d_k^−½, and g is `gate.log_decay(z)`.
    The carry is [rows, heads, d_k, d_v]. Returns [tokens, heads, d_v].
    """
    inputs = (q, k, v, z, beta, gate, cu_seqlens)
    if use_native(q) and v.shape[-1] <= cpu.WIDEST:
        return cpu.kda(*inputs, carry)
    if carry is None:
        return kda_with_state(*inputs)[0]
    if use_triton(q) and (gate.bound is None or cu_seqlens.diff().max() <= TILE):
        from k3.kernels.kda import gpu_decode

        return gpu_decode.decode(*inputs, carry)
    rows = upload(carry.rows, q.device)
    o, end = kda_with_state(*inputs, carry.buffer[rows])
    if carry.update:
        carry.buffer[rows] = end
    return o


def kda_with_state(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each sequence's last state. Gradients flow through it, and to `start`.

    Both are [sequences, heads, d_k, d_v] in fp32.
    """
    inputs = (q, k, v, z, beta, gate, cu_seqlens, start)
    if use_native(q) and v.shape[-1] <= cpu.WIDEST:
        return cpu.kda_with_state(*inputs)
    if use_fla(q):
        from k3.kernels.kda import peer

        return peer.kda_with_state(*inputs)
    if use_triton(q) and gate.bound is not None:
        from k3.kernels.kda import gpu

        return gpu.kda_with_state(*inputs)
    g = gate.log_decay(z)
    return tiled(q, k, v, g, beta, cu_seqlens, start, bounded=gate.bound is not None)
