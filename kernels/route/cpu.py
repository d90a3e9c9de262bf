import torch
from torch import Tensor

from k3.kernels.native import call, dense
from k3.kernels.route.reference import BINS, histogram_range


def route(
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
