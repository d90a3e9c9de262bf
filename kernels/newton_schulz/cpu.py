import torch
from torch import Tensor

from k3.kernels.native import call, dense
from k3.kernels.newton_schulz.reference import COEFFICIENTS, LEAST_NORM, STEPS


def orthogonalize(x: Tensor) -> Tensor:
    x = dense(x)
    y = torch.empty_like(x)
    call("orthogonalize", *x.shape, STEPS, *COEFFICIENTS, LEAST_NORM, x, y)
    return y
