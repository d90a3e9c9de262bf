from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32


class Element(NamedTuple):
    """A small floating-point type."""

    mantissa_bits: int
    min_exponent: int
    max_exponent: int
    largest: float
    round_up: int
    """Added to the bits of a block's maximum before its exponent decides the scale."""


# As in `compressed-tensors`, a maximum of 1.75 times a power of two counts as the next power. Under
# OCP's plain floor, a packed block whose maximum is 4 lies on the edge between two scales: the
# least shrinking in further training would clip that weight to 3.
E2M1 = Element(1, 0, 2, 6.0, 1 << 21)
E4M3 = Element(3, -6, 8, 448.0, 0)


def _exponent(magnitude: Tensor, round_up: int = 0) -> Tensor:
    """floor(log2), read from the bits; −127 for zero."""
    return ((magnitude.view(torch.int32) + round_up) >> 23) - 127


def scale_exponent(blocks: Tensor, element: Element) -> Tensor:
    """blocks: [..., 32] in fp32 -> [..., 1]."""
    exponent = _exponent(blocks.abs().amax(-1, keepdim=True), element.round_up)
    return (exponent - element.max_exponent).clamp(min=-127)


def round_mx(x: Tensor, element: Element) -> Tensor:
    blocks = torch.unflatten(x.float(), -1, (-1, BLOCK))
    scale = scale_exponent(blocks, element).float().exp2()
    magnitude = (blocks.abs() / scale).clamp(max=element.largest)
    exponent = _exponent(magnitude).clamp(min=element.min_exponent)
    step = (exponent - element.mantissa_bits).float().exp2()
    return ((magnitude / step).round() * step * scale).copysign(blocks).flatten(-2)
