"""Encodes the values that QAT rounds to, so that packing cannot round in another way."""

import torch
from torch import Tensor

from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.mx.reference import BLOCK, E2M1, E4M3, Element, scale_exponent

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SCALE_BIAS = 127
SCALE_NAN = 255


def pack_mxfp4(w: Tensor) -> tuple[Tensor, Tensor]:
    """w: [..., n] -> uint8 [..., n / 2], the even column in the low bits; uint8 [..., n / 32]."""
    w = w.detach().float()
    elements, scale = _factor(w, round_mxfp4(w), E2M1)
    codes = torch.bucketize(elements.abs(), w.new_tensor(MAGNITUDES[:-1]), out_int32=True).byte()
    codes |= elements.signbit().byte() << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale


def unpack_mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    """packed: [..., n / 2], scale: [..., n / 32] -> fp32 [..., n]."""
    magnitudes = torch.tensor(MAGNITUDES, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])
    by_byte = torch.cartesian_prod(values, values).flip(1)
    return _scaled(torch.embedding(by_byte, packed.int()).flatten(-2), scale)


def pack_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """x: [..., n] -> E4M3 [..., n], uint8 [..., n / 32]."""
    x = x.detach().float()
    elements, scale = _factor(x, round_mxfp8(x), E4M3)
    return elements.to(torch.float8_e4m3fn), scale


def unpack_mxfp8(elements: Tensor, scale: Tensor) -> Tensor:
    """elements: [..., n], scale: [..., n / 32] -> fp32 [..., n]."""
    return _scaled(elements.float(), scale)


def _factor(x: Tensor, rounded: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """Splits `rounded` into elements and scales. A block that is not finite gets NaN's scale."""
    blocks = _blocks(x)
    scale = (scale_exponent(blocks, element)[..., 0] + SCALE_BIAS).byte()
    scale.masked_fill_(~blocks.isfinite().all(-1), SCALE_NAN)
    return (_blocks(rounded) / _powers(scale)).flatten(-2), scale


def _scaled(elements: Tensor, scale: Tensor) -> Tensor:
    return (_blocks(elements) * _powers(scale)).flatten(-2)


def _blocks(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (-1, BLOCK))


def _powers(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu).float()[..., None]
