"""What is decided about all documents together: duplicates, the sample, and the splits."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from k3.config.data import CorpusConfig
from k3.data.clean.dedup import RELATED, Indices, Signatures, clusters, first_equal, similar_texts
from k3.data.corpus import Split
from k3.data.report import EXAMPLES, CleaningStep, RecordOrigin, Tally

# What passed the workers waits on disk, until duplicates and splits are known.

_PLACE = [("source", "u2"), ("file", "u4"), ("number", "i8"), ("line", "i8")]
_ROW = np.dtype([*_PLACE, ("size", "i8"), ("digest", "S16")])


@dataclass
class Passed:
    """A batch's survivors, all of one source."""

    source: int
    tally: Tally = field(default_factory=Tally)
    names: dict[int, str] = field(default_factory=dict)
    rows: list[tuple[int, int, int, int, int, bytes]] = field(default_factory=list)
    contents: list[bytes] = field(default_factory=list)
    signatures: bytearray = field(default_factory=bytearray)

    def keep(
        self, order: tuple[int, int], origin: RecordOrigin, content: bytes, mark: Signatures
    ) -> None:
        """`order` is the file's number in the source, and the record's in the file."""
        self.names[order[0]] = origin.file
        self.rows.append((self.source, *order, origin.line, len(content), xxh3_128_digest(content)))
        self.contents.append(content)
        self.signatures += mark.tobytes()


class Spool:
    """Batches arrive in any order. Once sealed, items are numbered in their sources' order."""

    def __init__(self, folder: Path, sources: int) -> None:
        self.tallies = [Tally() for _ in range(sources)]
        self._folder, self._names = folder, dict[tuple[int, int], str]()
        self._files = {n: (folder / n).open("w+b") for n in ("rows", "contents", "signatures")}

    def add(self, passed: Passed) -> None:
        self.tallies[passed.source].add(passed.tally)
        self._names |= {(passed.source, file): name for file, name in passed.names.items()}
        self._files["rows"].write(np.array(passed.rows, _ROW).tobytes())
        self._files["contents"].write(b"".join(passed.contents))
        self._files["signatures"].write(passed.signatures)

    def seal(self) -> None:
        for file in self._files.values():
            file.flush()
        rows = np.fromfile(self._folder / "rows", _ROW)
        self.arrival: Indices = np.lexsort([rows[key] for key in ("number", "file", "source")])
        """Where each item's signature is."""
        self._starts = (np.cumsum(rows["size"]) - rows["size"])[self.arrival]
        self.rows: NDArray[Any] = rows[self.arrival]

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def signatures(self) -> Signatures:
        mapped = np.memmap(self._folder / "signatures", np.uint64, "r")
        return np.asarray(mapped).reshape(len(self.rows), -1)

    def content(self, item: int, start: int = 0, size: int | None = None) -> bytes:
        rest = self.rows["size"][item] - start
        size = rest if size is None else min(size, rest)
        return os.pread(self._files["contents"].fileno(), size, self._starts[item] + start)

    def origin(self, item: int) -> RecordOrigin:
        source, file, _, line, *_ = self.rows[item].item()
        return RecordOrigin(self._names[source, file], line)

    def distinct(self) -> Indices:
        """The items that are no exact copy of an earlier one. The others are dropped."""
        items = np.arange(len(self.rows))
        return self.drop_copies(items, first_equal(self.rows["digest"]), "exact copy")

    def drop_copies(self, items: Indices, first: Indices, reason: str) -> Indices:
        """`first` holds positions in `items`. Returns those that are their own."""
        own = first == np.arange(len(items))
        self.drop(items[~own], "duplicates", reason, items[first[~own]])
        return np.flatnonzero(own)

    def drop(
        self, items: Indices, step: CleaningStep, reason: str, like: Indices | None = None
    ) -> None:
        for source, tally in enumerate(self.tallies):
            own = np.flatnonzero(self.rows["source"][items] == source)
            for at in own[:EXAMPLES]:
                note = "" if like is None else "of {}:{}".format(*self.origin(like[at]))
                tally.drop(step, reason, self.origin(items[at]), self._excerpt(items[at]), note)
            if len(own) > EXAMPLES:
                tally.dropped[step, reason] += len(own) - EXAMPLES

    def count(self, items: Indices) -> Sequence[int]:
        """How many of them each source has."""
        return list(map(int, np.bincount(self.rows["source"][items], minlength=len(self.tallies))))

    def _excerpt(self, item: int) -> str:
        return self.content(item, 0, 4096).partition(b"\0")[0].decode(errors="ignore")


SHORTEST_CUT = 2**10


@dataclass(frozen=True)
class Parts:
    """Byte ranges of spooled documents: nearly always the whole of one."""

    item: Indices
    start: Indices
    size: Indices

    def __getitem__(self, index: Indices) -> "Parts":
        return Parts(self.item[index], self.start[index], self.size[index])

    def __len__(self) -> int:
        return len(self.item)


def select(spool: Spool, config: CorpusConfig, seed: int) -> dict[Split, Parts]:
    """Each split in a seeded order, which depends on content alone."""
    items = spool.distinct()
    pairs = similar_texts(spool.signatures(), spool.arrival[items])
    family = clusters(len(items), pairs, RELATED)
    if config.near_duplicates:
        first = clusters(len(items), pairs, config.near_duplicates)
        own = spool.drop_copies(items, first, "near copy")
        items, family = items[own], family[own]

    total = min(int(spool.rows["size"][items].sum()), config.max_bytes or 2**63)
    parts, family = _cut(spool, items, family, max(SHORTEST_CUT, int(total * config.held_out / 4)))
    digests = zip(spool.rows["digest"][parts.item], parts.start, strict=True)
    keys = (xxh3_64_intdigest(b"%d %b" % (start, digest), seed) for digest, start in digests)
    order = np.argsort(np.fromiter(keys, np.uint64, len(parts)), kind="stable")
    order = order[np.cumsum(parts.size[order]) <= total]

    kept = np.unique(parts.item[order])
    spool.drop(np.setdiff1d(items, kept), "sample", "beyond max_bytes")
    cut = spool.count(np.intersect1d(parts.item[parts.start > 0], kept))
    for tally, count, several in zip(spool.tallies, spool.count(kept), cut, strict=True):
        tally.kept = count
        tally.change("sample", "cut into parts", several)
    splits = _splits(family[order], config.held_out)
    return {split: parts[order[chosen]] for split, chosen in splits.items()}


def _cut(spool: Spool, items: Indices, family: Indices, limit: int) -> tuple[Parts, Indices]:
    """Cutting lets a corpus of one book have a held-out share too.

    The parts of a document without relatives may go to different splits.
    """
    sizes = spool.rows["size"][items]
    bounds = {
        at: list(_bounds(spool.content(items[at]), limit)) for at in np.flatnonzero(sizes > limit)
    }
    counts = np.ones(len(items), np.int64)
    counts[list(bounds)] = [len(ends) - 1 for ends in bounds.values()]
    first, owner = np.cumsum(counts) - counts, np.repeat(np.arange(len(items)), counts)
    parts = Parts(items[owner], np.zeros(len(owner), np.int64), sizes[owner])
    for at, ends in bounds.items():
        for index, (start, end) in enumerate(pairwise(ends), first[at]):
            parts.start[index], parts.size[index] = start, end - start
    alone = np.bincount(family)[family] == 1
    return parts, np.where(alone[owner], -1 - np.arange(len(owner)), family[owner])


def _bounds(text: bytes, limit: int) -> Iterator[int]:
    """After a line break where there is one, and never within a character."""
    start = 0
    while len(text) - start > limit:
        yield start
        start = text.rfind(b"\n", start + limit // 2, start + limit) + 1 or start + limit
        while text[start] & 0xC0 == 0x80:
            start -= 1
    yield from (start, len(text))


def _splits(family: Indices, held_out: float) -> dict[Split, Indices]:
    """Whole families, in order, fill the test split and then the development split."""
    quota, head = max(1, round(held_out * len(family))), first_equal(family)
    sizes = np.bincount(head, minlength=len(head))
    # A family that would be most of a split by itself is trained on.
    sizes[sizes > max(quota // 2, min(8, len(family) // 3))] = 0
    split = np.zeros(len(head), np.int8)
    for number in (2, 1):
        chosen = (sizes > 0) & (np.cumsum(sizes) - sizes < quota)
        split[chosen], sizes[chosen] = number, 0
    names: tuple[Split, ...] = ("train", "dev", "test")
    return {name: np.flatnonzero(split[head] == number) for number, name in enumerate(names)}
