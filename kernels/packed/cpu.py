import torch
from torch import Tensor

from k3.kernels.native import call, dense


def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    groups, outputs, pairs = codes.shape
    if x.shape[1] != 2 * pairs:
        raise ValueError(f"cannot multiply {x.shape[1]} columns by a matrix of {2 * pairs} inputs")
    y = x.new_empty((len(x), outputs), dtype=torch.float32)
    weights = (codes.contiguous(), scales.contiguous())
    call("packed_product", groups, offsets, outputs, 2 * pairs, dense(x), *weights, y)
    return y
