"""A batch that is cut along its tokens, into one fragment for each rank."""

from bisect import bisect_right
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k3.chat.pictures import MERGE
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.parallel.collectives import stack
from k3.parallel.mesh import Group
from k3.records.batch import Batch, Images


class Cuts:
    """Where a batch is cut, and which documents that cuts. Every rank can tell from the offsets."""

    def __init__(self, cu_seqlens: Tensor, group: Group) -> None:
        self.group, starts = group, cu_seqlens.tolist()
        self.bounds: list[int] = [starts[-1] * r // group.size for r in range(group.size + 1)]
        self.origins: list[int] = [starts[bisect_right(starts, b) - 1] for b in self.bounds]
        """Where the document starts that each rank's first token is in."""
        first, last = self.bounds[group.rank : group.rank + 2]
        self.own = slice(first, last)
        self.cu_seqlens = cu_seqlens.clamp(first, last).unique_consecutive() - first
        """Of the pieces of documents on this rank."""

    def seen(self, rank: int, by: int) -> int:
        """How many of one rank's last tokens are in the document that a later rank starts in."""
        if not 0 <= rank < by < self.group.size:
            return 0
        return max(0, self.bounds[rank + 1] - max(self.bounds[rank], self.origins[by]))

    @property
    def earlier(self) -> range:
        """The ranks that hold the beginning of this rank's first document."""
        rank = self.group.rank
        return range(bisect_right(self.bounds, self.origins[rank]) - 1, rank)

    @property
    def clean(self) -> bool:
        """No document is cut."""
        return self.origins == self.bounds


@dataclass(frozen=True)
class Fragment(Batch):
    """`cu_seqlens` is still that of the whole batch."""

    group: Group = Group()  # noqa: RUF009

    def whole(self, values: Tensor) -> Tensor:
        sizes = [last - first for first, last in pairwise(Cuts(self.cu_seqlens, self.group).bounds)]
        padded = torch.cat([values, values.new_zeros(max(sizes) - len(values), *values.shape[1:])])
        every = zip(stack(self.group, padded), sizes, strict=True)
        return torch.cat([rows[:size] for rows, size in every])

    def ahead(self, values: Tensor, steps: int) -> Tensor:
        return super().ahead(self.whole(values), steps)[Cuts(self.cu_seqlens, self.group).own]


def fragment(batch: Batch, group: Group, config: ModelConfig) -> Fragment:
    """For a batch with at least a token for each rank."""
    own = Cuts(batch.cu_seqlens, group).own
    values: dict[str, Any] = {f.name: getattr(batch, f.name) for f in fields(batch)}
    values |= {name: value[own] for name, value in values.items() if isinstance(value, Tensor)}
    values["cu_seqlens"] = batch.cu_seqlens
    if batch.images and config.vision:
        values["images"] = _pictures(batch.images, batch.tokens == config.placeholder, own)
    return Fragment(**values, group=group)


def _pictures(images: Images, placeholders: Tensor, own: slice) -> Images | None:
    """Those with a token in the fragment. A picture that is cut is encoded on both sides."""
    grids = np.array(images.grid_thws)
    patches = np.cumsum([0, *grids.prod(1)]).tolist()
    tokens = np.cumsum([0, *grids[:, 1:].prod(1) // MERGE**2]).tolist()
    if tokens[-1] != (places := int(placeholders.sum())):
        raise UserError(
            f"the pictures make {tokens[-1]} tokens, and the input has {places} placeholders"
        )
    start, stop = (int(placeholders[:end].sum()) for end in (own.start, own.stop))
    if start == stop:
        return None
    first, last = bisect_right(tokens, start) - 1, bisect_right(tokens, stop - 1)
    return Images(
        images.pixel_values[patches[first] : patches[last]],
        images.grid_thws[first:last],
        kept=(start - tokens[first], stop - tokens[first]),
    )
