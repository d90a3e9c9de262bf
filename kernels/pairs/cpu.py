from torch import Tensor

from k3.kernels.native import call, dense


def sort_pairs(experts: Tensor, loads: Tensor) -> tuple[Tensor, Tensor]:
    slots, offsets = experts.new_empty(experts.shape), loads.new_empty(loads.shape[0] + 1)
    call("sort_pairs", experts.numel(), loads.shape[0], experts.contiguous(), loads, slots, offsets)
    return slots, offsets


def spread(x: Tensor, slots: Tensor, *weighted: Tensor | None) -> Tensor:
    x = dense(x)
    pairs = x.new_empty((slots.numel(), x.shape[1]))
    call("spread", *slots.shape, x.shape[1], slots, x, *weighted, pairs)
    return pairs


def gather(pairs: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    pairs = dense(pairs)
    x = pairs.new_empty((slots.shape[0], pairs.shape[1]))
    call("gather", *slots.shape, pairs.shape[1], slots, pairs, weights, x)
    return x
