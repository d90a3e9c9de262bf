import torch
from torch import Tensor

from k3.kernels.mx.reference import BLOCK, Element
from k3.kernels.native import call, dense


def round_mx(x: Tensor, element: Element) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    call("round_mx", x.numel() // BLOCK, *element, dense(x), y)
    return y
