"""A grouped product with weights that stay MXFP4. Only the experts that have rows are read."""

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense
from k3.kernels.packed import reference


def packed_linear_cpu(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    groups, outputs, pairs = codes.shape
    y = x.new_empty((len(x), outputs), dtype=torch.float32)
    weights = (codes.contiguous(), scales.contiguous())
    call("packed_product", groups, offsets, outputs, 2 * pairs, dense(x), *weights, y)
    return y


def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """`grouped_linear`, without a gradient. x: [rows, in] -> [rows, out].

    codes: [groups, out, in / 2], the even column in the low bits; scales: [groups, out, in / 32].
    """
    if x.shape[1] != (inputs := 2 * codes.shape[2]):
        raise ValueError(f"cannot multiply {x.shape[1]} columns by a matrix of {inputs} inputs")
    if use_triton(x):
        from k3.kernels.packed import gpu

        return gpu.packed_linear(x, codes, scales, offsets)
    operation = packed_linear_cpu if use_native(x) else reference.packed_linear
    return operation(x, codes, scales, offsets)
