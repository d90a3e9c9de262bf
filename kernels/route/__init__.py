"""A router's choice of experts, their loads, and Quantile Balancing's histogram."""

from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.route import cpu, reference
from k3.kernels.route.reference import BINS, histogram_range

__all__ = ["BINS", "histogram_range", "route"]


def route(
    scores: Tensor, bias: Tensor, chosen: int, *, histogram: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """scores: [tokens, experts], bias: [experts], both fp32.

    Returns the best experts by `scores + bias` [tokens, chosen], the tokens that each expert
    received [experts], and its counts of `cut-off − score` [experts, BINS].
    """
    scores = scores.detach()
    if use_native(scores):
        return cpu.route(scores, bias, chosen, histogram)
    if use_triton(scores):
        from k3.kernels.route import gpu

        return gpu.route(scores, bias, chosen, histogram)
    return reference.route(scores, bias, chosen, histogram)
