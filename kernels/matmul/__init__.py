"""Dense, grouped and batched matrix products."""

import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.dispatch import use_native
from k3.kernels.matmul import cpu, reference


def _native_fp32(x: Tensor) -> bool:
    return use_native(x) and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, in], weight: [out, in] -> [tokens, out]."""
    if _native_fp32(x) and x.dim() == 2:
        return cpu.grouped_linear(x, weight, None)
    return F.linear(x, weight)


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Rows `offsets[g]:offsets[g + 1]` of x: [rows, in] meet weight[g]: [out, in]."""
    if _native_fp32(x):
        return cpu.grouped_linear(x, weight, offsets)
    return reference.grouped_linear(x, weight, offsets)


def batched(a: Tensor, b: Tensor) -> Tensor:
    """a: [batch, m, k], b: [batch, k, n] -> [batch, m, n], without a gradient."""
    return cpu.batched(a, b) if _native_fp32(a) else torch.bmm(a, b)
