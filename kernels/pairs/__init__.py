"""Moves tokens to their experts and back.

A pair is a token with one of its experts. `slots: [tokens, chosen]` holds each pair's row once the
pairs are sorted by expert.
"""

from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.pairs import cpu, reference


def sort_pairs(experts: Tensor, loads: Tensor) -> tuple[Tensor, Tensor]:
    """experts: [tokens, chosen], loads: [experts] -> the slots, and where each expert's start."""
    operation = cpu.sort_pairs if use_native(experts) else reference.sort_pairs
    return operation(experts, loads)


def spread(x: Tensor, slots: Tensor) -> Tensor:
    """x: [tokens, width] -> [pairs, width]: a copy of each token in each of its slots."""
    if use_native(x):
        return cpu.spread(x, slots)
    if use_triton(x):
        from k3.kernels.pairs import gpu

        return gpu.spread(x, slots)
    return reference.spread(x, slots)


def gather(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """y: [pairs, width], weights: [tokens, chosen] -> each token's weighted sum of its slots."""
    if use_native(y):
        return cpu.gather(y, slots, weights)
    if use_triton(y):
        from k3.kernels.pairs import gpu

        return gpu.gather(y, slots, weights)
    return reference.gather(y, slots, weights)
