"""Tokenised documents on disk, and the windows of them that a step trains on."""

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from k3.seeds import derive

Tokens = NDArray[np.integer]


def write_shard(folder: Path, name: str, documents: Iterable[Sequence[int]]) -> int:
    """Returns the number of tokens."""
    arrays = [np.asarray(document, np.uint32) for document in documents]
    tokens = np.concatenate([np.empty(0, np.uint32), *arrays])
    np.save(folder / f"{name}.tokens.npy", tokens)
    np.save(folder / f"{name}.offsets.npy", np.cumsum([0, *map(len, arrays)]))
    return len(tokens)


class Shard:
    def __init__(self, folder: Path, name: str) -> None:
        self.tokens = np.load(folder / f"{name}.tokens.npy", mmap_mode="r")
        self.offsets = np.load(folder / f"{name}.offsets.npy")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def document(self, index: int) -> Tokens:
        return np.asarray(self.tokens[self.offsets[index] : self.offsets[index + 1]])

    def windows(self, context: int, first: int, count: int, seed: int) -> list[Tokens]:
        """Windows `first` to `first + count` of an endless, shuffled pass, cut where documents end.

        A position alone decides what is read, so resuming needs no state. Neighbours share one
        token, which is a target in one and an input in the other.
        """
        total = max(1, (len(self.tokens) - 1) // context)
        pieces = []
        for index in shuffled(total, first, count, seed):
            start, end = index * context, min((index + 1) * context + 1, len(self.tokens))
            inside = self.offsets[slice(*np.searchsorted(self.offsets, [start + 1, end]))]
            pieces += [self.tokens[a:b] for a, b in pairwise([start, *inside, end]) if b - a > 1]
        return pieces


def shuffled(total: int, first: int, count: int, seed: int) -> list[int]:
    """Places `first` to `first + count` of a stream that visits `range(total)` once an epoch."""
    places = (divmod(place, total) for place in range(first, first + count))
    return [int(_permutation(total, derive(seed, epoch))[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=8)
def _permutation(total: int, seed: int) -> Tokens:
    return np.random.default_rng(seed).permutation(total)
