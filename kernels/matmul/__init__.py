"""Dense, grouped and batched matrix products. On a GPU the dense ones are cuBLAS's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.matmul import cpu, reference
from k3.kernels.matmul.cpu import holding
from k3.kernels.native import bf16_unit

__all__ = ["batched", "exact_linear", "grouped_linear", "holding", "linear", "linears"]


def _bf16() -> bool:
    """The C++ products then round their operands, on a processor that multiplies bf16 itself."""
    return torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, in], weight: [out, in] -> [tokens, out]."""
    return linears(x, [weight])[0]


def linears(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """`linear` with each of the weights."""
    # AMX's matrix units, which PyTorch reaches, are several times faster than vectors.
    if use_native(x) and x.dim() == 2 and not (_bf16() and bf16_unit() == "amx"):
        return cpu.linears(x, weights, None, _bf16())
    return [F.linear(x, weight) for weight in weights]


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` in fp32, whatever the site's precision."""
    if use_native(x):
        return cpu.linears(x, [weight], None, False)[0]
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight)


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Rows `offsets[g]:offsets[g + 1]` of x: [rows, in] meet weight[g]: [out, in]."""
    if use_native(x):
        return cpu.linears(x, [weight], offsets, _bf16())[0]
    if use_triton(x):
        from k3.kernels.matmul import gpu

        return gpu.grouped_linear(x, weight, offsets)
    return reference.grouped_linear(x, weight, offsets)


def batched(a: Tensor, b: Tensor) -> Tensor:
    """a: [batch, m, k], b: [batch, k, n] -> [batch, m, n], without a gradient."""
    return cpu.batched(a, b) if use_native(a) else torch.bmm(a, b)
