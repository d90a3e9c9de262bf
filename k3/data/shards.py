"""Tokenised documents on disk, and the windows of them that a step trains on."""

import functools
import json
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from k3.errors import UserError
from k3.seeds import derive

Tokens = NDArray[np.integer]

VERSION = 1
PICTURES, CAPTIONS = "pictures", "captions"


class ShardWriter(AbstractContextManager["ShardWriter"]):
    """Streams documents into `<name>.bin`, and their ends into `<name>.offsets`."""

    def __init__(self, folder: Path, name: str, dtype: DTypeLike = np.uint32) -> None:
        self._dtype, self.tokens, self.documents = np.dtype(dtype), 0, 0
        header = {"version": VERSION, "dtype": self._dtype.str}
        (folder / f"{name}.json").write_text(json.dumps(header))
        self._tokens = (folder / f"{name}.bin").open("wb")
        self._offsets = (folder / f"{name}.offsets").open("wb")
        self._offsets.write(bytes(8))

    def add(self, document: ArrayLike) -> None:
        tokens = np.asarray(document, self._dtype)
        self.extend(tokens, [len(tokens)])

    def extend(self, tokens: Tokens, ends: ArrayLike) -> None:
        """Documents end at these positions of `tokens`, and the last may go on in the next call."""
        offsets = np.asarray(ends, "<i8") + self.tokens
        self._tokens.write(tokens.astype(self._dtype, copy=False).tobytes())
        self._offsets.write(offsets.tobytes())
        self.tokens, self.documents = self.tokens + len(tokens), self.documents + len(offsets)

    def __exit__(self, *exception: object) -> None:
        self._tokens.close()
        self._offsets.close()


def shard_files(name: str) -> list[str]:
    return [f"{name}.{suffix}" for suffix in ("json", "bin", "offsets")]


class Shard:
    """Memory-mapped."""

    def __init__(self, folder: Path, name: str) -> None:
        about, tokens, offsets = (folder / file for file in shard_files(name))
        header = json.loads(about.read_text())
        if header["version"] != VERSION:
            raise UserError(f"{about}: this k3 reads version {VERSION}, not {header['version']}")
        self.offsets = np.asarray(np.memmap(offsets, "<i8", "r"))
        self.tokens: Tokens = np.empty(0, header["dtype"])
        if self.offsets[-1]:
            self.tokens = np.asarray(np.memmap(tokens, header["dtype"], "r"))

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

    def long_starts(self, context: int) -> NDArray[np.int64]:
        """Where the windows start that fill the context from a single document."""
        counts = np.maximum(0, np.diff(self.offsets) - 1) // context
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.asarray(np.repeat(self.offsets[:-1], counts) + within * context)


def shuffled(total: int, first: int, count: int, seed: int) -> list[int]:
    """Places `first` to `first + count` of a stream that visits `range(total)` once an epoch."""
    places = (divmod(place, total) for place in range(first, first + count))
    return [int(_permutation(total, derive(seed, epoch))[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=32)
def _permutation(total: int, seed: int) -> Tokens:
    return np.random.default_rng(seed).permutation(total)
