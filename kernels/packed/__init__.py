"""A grouped product with weights that stay MXFP4. Only the experts that have rows are read."""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.packed import cpu, reference


def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """`grouped_linear`, without a gradient. x: [rows, in] -> [rows, out].

    codes: [groups, out, in / 2], the even column in the low bits; scales: [groups, out, in / 32].
    """
    operation = cpu.packed_linear if use_native(x) else reference.packed_linear
    return operation(x, codes, scales, offsets)
