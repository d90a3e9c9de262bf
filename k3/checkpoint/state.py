"""Training's state in a file for each rank, which any other set of ranks can read.

A file holds runs of tensors' rows, under the names of the whole model. An index says which.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from k3.checkpoint import schema as documents
from k3.checkpoint import shards
from k3.errors import UserError
from k3.model.parallel.mesh import RankGroup

Kind = Literal["weights", "optimizer"]
KINDS: tuple[Kind, ...] = ("weights", "optimizer")


class _Index(BaseModel):
    version: Literal[2]
    steps: NonNegativeInt
    rows: list[dict[str, tuple[NonNegativeInt, NonNegativeInt]]]
    """For each rank, where each of its entries starts and stops."""


def _index_file(kind: Kind) -> str:
    return f"{kind}.json"


def _file(kind: Kind, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def is_shard(file: str) -> bool:
    return bool(re.fullmatch(rf"({'|'.join(KINDS)})-\d+\.safetensors", file))


def write(
    folder: Path,
    kind: Kind,
    entries: Iterable[tuple[str, str, int, Tensor]],
    steps: int,
    world: RankGroup,
) -> None:
    """All ranks together. An entry is a weight's name, a key, its first row, and its values."""
    tensors, rows = {}, {}
    for name, key, first, values in entries:
        tensors[f"{key}/{name}"] = values
        rows[f"{key}/{name}"] = (first, first + len(values))
    if tensors:
        shards.write_file(tensors, folder / _file(kind, world.rank))
    index = _Index(version=2, steps=steps, rows=world.gather(rows))
    if world.rank == 0:
        (folder / _index_file(kind)).write_text(index.model_dump_json())


class StateReader:
    """Finds some rows of some weights, in as few files as it can."""

    def __init__(self, folder: Path, kind: Kind, wanted: Mapping[str, range]) -> None:
        """Only the index need be in the folder yet."""
        self.folder, self.wanted, path = folder, wanted, folder / _index_file(kind)
        index = documents.check(_Index, documents.parse(documents.read_bytes(path), path), path)
        self.steps = index.steps
        offers: dict[str, list[tuple[range, int, str]]] = defaultdict(list)
        for rank, entries in enumerate(index.rows):
            for entry, (first, stop) in entries.items():
                if rows := wanted.get(entry.partition("/")[2]):
                    shared = range(max(first, rows.start), min(stop, rows.stop))
                    offers[entry].append((shared, first, _file(kind, rank)))

        # A matrix across two shards is in both files. The one that is needed anyway goes first.
        use: Counter[str] = Counter()
        for shared, _, file in chain.from_iterable(offers.values()):
            use[file] += len(shared)
        self.sources: dict[str, list[tuple[range, int, str]]] = defaultdict(list)
        for entry, offered in offers.items():
            rows = wanted[entry.partition("/")[2]]
            lacking = np.arange(rows.stop) >= rows.start
            for shared, first, file in sorted(offered, key=lambda o: (-len(o[0]), -use[o[2]])):
                if lacking[shared.start : shared.stop].any():
                    lacking[shared.start : shared.stop] = False
                    self.sources[entry].append((shared, first, file))
            if lacking.any():
                raise UserError(f"{path}: no file has the row {lacking.argmax()} of {entry}")
        known = {entry.partition("/")[2] for entry in offers}
        # AdamW has no state for a weight that never had a gradient.
        if kind == "weights" and (missing := wanted.keys() - known):
            raise UserError(f"{path}: no file has {min(missing)}")

    @property
    def files(self) -> set[str]:
        return {file for sources in self.sources.values() for _, _, file in sources}

    def __iter__(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each weight's name, with a key and the wanted rows."""
        stored = {file: shards.scan_file(self.folder / file) for file in self.files}
        for entry, sources in self.sources.items():
            key, _, name = entry.partition("/")
            rows, example = self.wanted[name], stored[sources[0][2]][entry]
            values = torch.empty(len(rows), *example.shape[1:], dtype=example.dtype)
            for shared, first, file in sources:
                part = stored[file][entry].rows(shared.start - first, len(shared))
                values[shared.start - rows.start : shared.stop - rows.start] = part.read()
            yield name, key, values
