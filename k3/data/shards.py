"""Tokenised documents on disk, ours or those of another tool, and the windows that a step reads."""

import functools
import io
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from k3.chat import Tokenizer
from k3.config.data import TokenShards
from k3.data.read.files import File, list_files, open_bytes
from k3.errors import UserError
from k3.seeds import derive

# Tokenised documents on disk, and the windows of them that a step trains on.

Tokens = NDArray[np.integer]

VERSION = 1
IMAGES, CAPTIONS = "pictures", "captions"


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


class TokenShard:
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


# Token shards that another tool made, as k3's own.

RAW = (".bin", ".ds", ".tokens")
BLOCK = 2**22
_LLM_C = (20240520, 20240801)
"""llm.c's shards start with one of these, in a header of 256 int32."""


def copy_ready(config: TokenShards, tokenizer: Tokenizer, shard: ShardWriter) -> None:
    """Each separator becomes `[EOS][BOS]`, wherever the other tool put it."""
    files = list_files(config.path)
    files = [f for f in files if f.suffix in (".npy", *RAW) or f.url == config.path]
    if not files:
        raise UserError(f"{config.path}: holds no file that ends in .npy, {', '.join(RAW)}")
    for file in files:
        inside, seen = False, 0
        for block in _blocks(file, config.dtype):
            tokens, gap = block.astype(np.int64), block == config.separator
            if len(
                wrong := np.flatnonzero(
                    ((tokens < 0) | (tokens >= tokenizer.first_reserved)) & ~gap
                )
            ):
                raise UserError(
                    f"{file.url}: token {seen + wrong[0]:,} has the id {tokens[wrong[0]]}, and the "
                    f"tokenizer has {tokenizer.first_reserved:,}; check dtype and separator"
                )
            after_text = np.concatenate([[inside], ~gap[:-1]])
            tokens[gap] = tokenizer.eos
            keep = ~gap | after_text
            starts = np.flatnonzero((~gap & ~after_text)[keep])
            framed = np.insert(tokens[keep], starts, tokenizer.bos)
            shard.extend(framed, np.flatnonzero(framed == tokenizer.eos) + 1)
            inside, seen = not gap[-1], seen + len(block)
        if inside:
            shard.add([tokenizer.eos])


def _blocks(file: File, dtype: str | None) -> Iterator[Tokens]:
    with open_bytes(file) as stream:
        assert isinstance(stream, io.BufferedReader)
        start = stream.peek(8)[:8]
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            kind = _npy_type(file, stream)
        elif dtype is None:
            raise UserError(
                f"{file.url}: a raw file does not say its type; give data.tokens a dtype"
            )
        else:
            kind = np.dtype(dtype).newbyteorder("<")
            if int.from_bytes(start[:4], "little") in _LLM_C:
                stream.read(1024)
        while block := stream.read(BLOCK):
            if len(block) % kind.itemsize:
                raise UserError(f"{file.url}: cut short, or its ids are not {kind.name}")
            yield np.frombuffer(block, kind)


def _npy_type(file: File, stream: BinaryIO) -> np.dtype[np.integer]:
    npy = np.lib.format
    try:
        old = npy.read_magic(stream) == (1, 0)
        shape, by_column, kind = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
            stream
        )
    except ValueError as error:
        raise UserError(f"{file.url}: not a NumPy array: {error}") from None
    if kind.kind not in "iu" or (by_column and len(shape) > 1):
        raise UserError(f"{file.url}: expected integers in row order, got {kind} {list(shape)}")
    return kind
