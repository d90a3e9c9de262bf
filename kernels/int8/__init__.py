"""Weights for products in 8-bit integers on a CPU, with a scale for each block of 32 inputs.

MXFP4 weights keep their codes, whose doubled values are whole numbers. Other weights are rounded to
8 bits, and so are the inputs. `Program.linears` does the multiplying.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from k3.kernels.int8 import reference
from k3.kernels.mx.reference import BLOCK

PANEL, BLOCK_WORDS = 16, 10
"""Outputs that lie together, and the size of a block of rounded inputs. They mirror cpu.cpp."""


def fits(weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return outputs % PANEL == 0 and inputs % BLOCK == 0


@dataclass(frozen=True)
class Int8Matrix:
    codes: Tensor
    """[out / 16, in / 32, bits, 16, 4]. With 4 bits, a byte's high half is four inputs further."""
    scales: Tensor
    """[out / 16, in / 32, 16], in bf16."""

    @classmethod
    def rounded(cls, weight: Tensor) -> Self:
        return cls._in_panels(*reference.round_weights(weight))

    @classmethod
    def of_mxfp4(cls, packed: Tensor, scales: Tensor) -> Self:
        """packed: [out, in / 2], the even column in the low bits; scales: [out, in / 32]."""
        low, high = torch.stack([packed & 15, packed >> 4], 2).view(len(packed), -1, 2, 4).unbind(2)
        return cls._in_panels(low | high << 4, scales.view(torch.float8_e8m0fnu).bfloat16() / 2)

    @classmethod
    def _in_panels(cls, codes: Tensor, scales: Tensor) -> Self:
        panels, blocks = len(scales) // PANEL, scales.shape[1]
        codes = codes.reshape(panels, PANEL, blocks, -1, 4).permute(0, 2, 3, 1, 4)
        return cls(codes.contiguous(), scales.view(panels, PANEL, blocks).mT.contiguous())
