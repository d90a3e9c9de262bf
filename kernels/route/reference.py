import torch
from torch import Tensor

BINS = 1000


def histogram_range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first bin starts and how wide each is; they span [b_min − 1, b_max + 1]."""
    return bias.min() - 1, (bias.max() - bias.min() + 2) / BINS


def route(
    scores: Tensor, bias: Tensor, chosen: int, histogram: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    count = len(bias)
    best, experts = (scores + bias).topk(chosen + 1)
    experts = experts[:, :-1]
    loads = experts.flatten().bincount(minlength=count)
    if not histogram:
        return experts, loads, None
    low, width = histogram_range(bias)
    bins = ((best[:, -1:] - scores - low) / width).long().clamp(0, BINS - 1)
    bins += torch.arange(count, device=bins.device) * BINS
    return experts, loads, bins.flatten().bincount(minlength=count * BINS).view(count, BINS)
