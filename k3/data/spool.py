"""What passed the workers waits on disk, until duplicates and splits are known."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from k3.data.clean.similarity import Indices, Signatures, first_equal
from k3.data.tally import EXAMPLES, Origin, Step, Tally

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
        self, order: tuple[int, int], origin: Origin, content: bytes, mark: Signatures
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

    def origin(self, item: int) -> Origin:
        source, file, _, line, *_ = self.rows[item].item()
        return Origin(self._names[source, file], line)

    def distinct(self) -> Indices:
        """The items that are no exact copy of an earlier one. The others are dropped."""
        items = np.arange(len(self.rows))
        return self.drop_copies(items, first_equal(self.rows["digest"]), "exact copy")

    def drop_copies(self, items: Indices, first: Indices, reason: str) -> Indices:
        """`first` holds positions in `items`. Returns those that are their own."""
        own = first == np.arange(len(items))
        self.drop(items[~own], "duplicates", reason, items[first[~own]])
        return np.flatnonzero(own)

    def drop(self, items: Indices, step: Step, reason: str, like: Indices | None = None) -> None:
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
