import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.mx.reference import BLOCK


def _matrix(codes: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()
    exponent, mantissa = nibbles >> 1 & 3, (nibbles & 1) / 2
    magnitude = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    powers = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(BLOCK, 1)
    return torch.where(nibbles < 8, magnitude, -magnitude) * powers


def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    groups = enumerate(x.split(offsets.diff().tolist()))
    products = [F.linear(rows, _matrix(codes[g], scales[g])) for g, rows in groups if len(rows)]
    return torch.cat(products) if products else x.new_empty(0, codes.shape[1])
