"""Exchanges that carry gradients back.

The backward pass is an exchange too, so every rank must reach it: use the result, if only an empty
slice of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from k3.parallel.mesh import Group


class Split(NamedTuple):
    """Rows for each rank, and from each."""

    sent: list[int]
    received: list[int]

    @property
    def back(self) -> "Split":
        return Split(self.received, self.sent)


def all_to_all(group: Group, x: Tensor, split: Split) -> Tensor:
    """Without a gradient."""
    y = x.new_empty(sum(split.received), *x.shape[1:])
    distributed.all_to_all_single(y, x.contiguous(), split.received, split.sent, group.handle)
    return y


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, splits: Sequence[Split], *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.splits = group, splits
        ys = [all_to_all(group, x, split) for x, split in zip(xs, splits, strict=True)]
        others = zip(ys[1:], ctx.needs_input_grad[3:], strict=True)
        ctx.mark_non_differentiable(*(y for y, needed in others if not needed))
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        each = zip(dys, ctx.splits, ctx.needs_input_grad[2:], strict=True)
        dxs = [
            all_to_all(ctx.group, d, split.back) if needed else None for d, split, needed in each
        ]
        return None, None, *dxs


def exchange(group: Group, *parts: tuple[Tensor, Split]) -> tuple[Tensor, ...]:
    """An all-to-all of each tensor's rows. It is enough to use the first result."""
    xs, splits = zip(*parts, strict=True)
    ys: tuple[Tensor, ...] = _Exchange.apply(group, splits, *xs)  # type: ignore[no-untyped-call]
    return ys


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, x: Tensor, *sources: Tensor) -> Tensor:
        ctx.group, ctx.sources = group, len(sources)
        return group.stack(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ones = [1] * ctx.group.size
        return None, all_to_all(ctx.group, dy, Split(ones, ones)).sum(0), *[None] * ctx.sources


def stack(group: Group, x: Tensor, *sources: Tensor) -> Tensor:
    """[...] -> [ranks, ...]. `sources`: what x is made from, if on some ranks it is a constant."""
    y: Tensor = _Stack.apply(group, x, *sources)  # type: ignore[no-untyped-call]
    return y
