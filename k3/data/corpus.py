"""The splits of a corpus, and the documents of a `data` artifact."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from k3.config.data import TextDomain
from k3.errors import UserError
from k3.seeds import derive

# The documents of a `data` artifact: one Parquet file for each split.

VERSION = b"1"
GROUP_CHARACTERS = 2**22

_SCHEMA = pa.schema(
    {"text": pa.large_string(), "domain": pa.string(), "file": pa.string(), "line": pa.int64()},
    metadata={b"k3.version": VERSION},
)


class CorpusEntry(NamedTuple):
    text: str
    domain: TextDomain = "general"
    file: str = ""
    line: int = 0


def write_split(folder: Path, split: str, entries: Iterable[CorpusEntry]) -> None:
    path = folder / f"{split}.parquet"
    with pq.ParquetWriter(path, _SCHEMA, use_dictionary=["domain"], write_statistics=False) as file:
        group: list[CorpusEntry] = []
        size = 0
        for entry in entries:
            group.append(entry)
            if (size := size + len(entry.text)) >= GROUP_CHARACTERS:
                file.write_table(pa.table(list(zip(*group, strict=True)), _SCHEMA))
                group, size = [], 0
        if group:
            file.write_table(pa.table(list(zip(*group, strict=True)), _SCHEMA))


def split_groups(folder: Path, split: str) -> Iterator[list[CorpusEntry]]:
    """A few megabytes at a time."""
    path = folder / f"{split}.parquet"
    with pq.ParquetFile(path) as file:
        if (version := file.schema_arrow.metadata.get(b"k3.version")) != VERSION:
            raise UserError(f"{path}: this k3 reads version {VERSION.decode()}, not {version!r}")
        for index in range(file.num_row_groups):
            yield list(map(CorpusEntry, *file.read_row_group(index).to_pydict().values()))


def split_length(folder: Path, split: str) -> int:
    return int(pq.read_metadata(folder / f"{split}.parquet").num_rows)


def split_entries(folder: Path, split: str) -> Iterator[CorpusEntry]:
    return (entry for group in split_groups(folder, split) for entry in group)


def read_split(folder: Path, split: str, limit: int | None = None) -> list[str]:
    """A split is shuffled, so its start is a fair sample."""
    return [entry.text for entry in islice(split_entries(folder, split), limit)]


# Splits that depend on content alone, so that nothing held out can also be trained on.

Split = Literal["train", "dev", "test"]
SPLITS: tuple[Split, ...] = ("train", "dev", "test")
HELD_OUT_PERCENT = 15


def split_of(content: str) -> Split:
    bucket = derive("split", content) % 100
    if bucket < HELD_OUT_PERCENT:
        return "test"
    return "dev" if bucket < 2 * HELD_OUT_PERCENT else "train"
