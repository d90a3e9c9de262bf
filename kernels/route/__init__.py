"""A router's choice of experts, their loads, and Quantile Balancing's histogram."""

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense
from k3.kernels.route import reference
from k3.kernels.route.reference import BINS, histogram_range


def route_cpu(
    scores: Tensor, bias: Tensor, chosen: int, histogram: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    tokens, count = scores.shape
    experts = scores.new_empty((tokens, chosen), dtype=torch.int64)
    loads, counts, low, width = experts.new_zeros(count), None, 0.0, 1.0
    if histogram:
        counts = experts.new_zeros(count, BINS)
        low, width = map(float, histogram_range(bias))
    sizes = (tokens, count, chosen, BINS, low, width)
    call("route", *sizes, dense(scores), dense(bias), experts, loads, counts)
    return experts, loads, counts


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
        return route_cpu(scores, bias, chosen, histogram)
    if use_triton(scores):
        from k3.kernels.route import gpu

        return gpu.route(scores, bias, chosen, histogram)
    return reference.route(scores, bias, chosen, histogram)
