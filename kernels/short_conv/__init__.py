"""Swish of a causal, depthwise convolution that never looks across a document's start."""

from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.short_conv import cpu, reference


def short_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None) -> Tensor:
    """x: [tokens, channels], weight: [channels, taps]; the last tap meets the current token.

    The carry is the window of earlier inputs, [rows, taps − 1, channels].
    """
    if use_native(x):
        return cpu.short_conv(x, weight, cu_seqlens, carry)
    if use_triton(x):
        from k3.kernels.short_conv import gpu

        return gpu.short_conv(x, weight, cu_seqlens, carry)
    return reference.short_conv(x, weight, cu_seqlens, carry)
