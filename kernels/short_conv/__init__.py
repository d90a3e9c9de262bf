"""Swish of a causal, depthwise convolution that never looks across a document's start."""

from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.dispatch import use_native
from k3.kernels.short_conv import cpu, reference


def short_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None) -> Tensor:
    """x: [tokens, channels], weight: [channels, taps]; the last tap meets the current token.

    The carry is the window of earlier inputs, [rows, taps − 1, channels].
    """
    operation = cpu.short_conv if use_native(x) else reference.short_conv
    return operation(x, weight, cu_seqlens, carry)
