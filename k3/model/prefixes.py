"""Computes once the tokens that sequences start with in common, such as a group's prompt."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from k3.records.batch import Batch, offsets


@dataclass(frozen=True)
class SharedPrefixes:
    """Each sequence owns the positions after the start that it shares with the one before it.

    A causal model gives equal prefixes equal activations. So it runs on the owned positions alone,
    and only what looks across tokens reads the whole sequences, through `expand`. The backward
    pass of `expand` sums a prefix's gradients over all who read it.
    """

    cu_seqlens: Tensor
    """Of the whole sequences."""
    cu_owned: Tensor
    owned: Tensor
    """[owned]: their places in the batch."""
    source: Tensor
    """[tokens]: the owned position that stands for each."""

    @classmethod
    def of(cls, batch: Batch, placeholder: int | None = None) -> Self | None:
        """None if nothing is shared. Equal placeholders need not stand for equal images."""
        if not batch.share_prefixes:
            return None
        tokens = batch.tokens.cpu().numpy()
        inputs = tokens[:, None]
        if batch.experts is not None:
            inputs = np.concatenate([inputs, batch.experts.flatten(1).cpu().numpy()], 1)
        original, before = np.arange(len(tokens)), slice(0, 0)
        counts = []
        for start, stop in pairwise(batch.cu_seqlens.tolist()):
            # Every sequence owns its last position, so that none is empty.
            most = max(0, min(before.stop - before.start, stop - start - 1))
            same = (inputs[start : start + most] == inputs[before][:most]).all(1)
            shared = int((same & (tokens[start : start + most] != placeholder)).cumprod().sum())
            original[start : start + shared] = original[before][:shared]
            counts.append(stop - start - shared)
            before = slice(start, stop)
        if sum(counts) == len(tokens):
            return None
        owned, source = (
            torch.from_numpy(index).to(batch.tokens.device)
            for index in np.unique(original, return_inverse=True)
        )
        return cls(batch.cu_seqlens, offsets(counts), owned, source)

    def keep(self, values: Tensor) -> Tensor:
        """[tokens, ...] -> [owned, ...]"""
        return values.index_select(0, self.owned.to(values.device))

    def expand(self, values: Tensor) -> Tensor:
        """[owned, ...] -> [tokens, ...]"""
        return values.index_select(0, self.source)
