import torch
from torch import Tensor
from torch.nn import functional as F


def _inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(places).index_copy_(0, permutation, places)


def sort_pairs(experts: Tensor, loads: Tensor) -> tuple[Tensor, Tensor]:
    slots = _inverse(experts.flatten().argsort(stable=True))
    return slots.view(experts.shape), F.pad(loads.cumsum(0), (1, 0))


def spread(x: Tensor, slots: Tensor) -> Tensor:
    return x.index_select(0, _inverse(slots.flatten()) // slots.shape[1])


def gather(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    pairs = y.index_select(0, slots.flatten()).view(*slots.shape, y.shape[1])
    return (pairs * weights[..., None]).sum(1)
