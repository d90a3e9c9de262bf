"""Muon's orthogonalisation: five steps of X ← a X + (b G + c G²) X, with G = X Xᵀ."""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.newton_schulz import cpu, reference


def orthogonalize(x: Tensor) -> Tensor:
    """x: [blocks, rows, columns] -> the same singular vectors, with singular values near 1.

    A block's result does not depend on the blocks beside it.
    """
    return cpu.orthogonalize(x) if use_native(x) else reference.orthogonalize(x)
