import torch
from torch import Tensor

from k3.kernels.mx.reference import BLOCK


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> int8 [out, in / 32, 32], and bf16 scales [out, in / 32, 1]."""
    blocks = torch.unflatten(weight, 1, (-1, BLOCK))
    # Raised by more than bf16 can round it down, so that no code passes 127.
    scales = (blocks.abs().amax(2, keepdim=True) * (1.004 / 127)).clamp(min=1e-30).bfloat16()
    return (blocks / scales).round_().to(torch.int8), scales


def int8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` has the values that the codes stand for."""
    blocks = torch.unflatten(x, 1, (-1, BLOCK))
    scales = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks * (1 / scales)).round() * scales).flatten(1) @ weight.T
