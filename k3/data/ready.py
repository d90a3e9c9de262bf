"""Token shards that another tool made, as k3's own."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from k3.chat import Tokenizer
from k3.config.data import TokenShards
from k3.data.read.files import File, list_files
from k3.data.read.streams import open_bytes
from k3.data.shards import ShardWriter, Tokens
from k3.errors import UserError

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
