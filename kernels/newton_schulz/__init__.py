"""Muon's orthogonalisation: five steps of X ← a X + (b G + c G²) X, with G = X Xᵀ."""

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.native import call, dense
from k3.kernels.newton_schulz import reference
from k3.kernels.newton_schulz.reference import COEFFICIENTS, LEAST_NORM, STEPS


def orthogonalize_cpu(x: Tensor) -> Tensor:
    x = dense(x)
    y = torch.empty_like(x)
    call("orthogonalize", *x.shape, STEPS, *COEFFICIENTS, LEAST_NORM, x, y)
    return y


def orthogonalize(x: Tensor) -> Tensor:
    """x: [blocks, rows, columns] -> the same singular vectors, with singular values near 1.

    A block's result does not depend on the blocks beside it.
    """
    return orthogonalize_cpu(x) if use_native(x) else reference.orthogonalize(x)
