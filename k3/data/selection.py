"""What is decided about all documents together: duplicates, the sample, and the splits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from k3.config.data import CorpusConfig
from k3.data.clean.similarity import RELATED, Indices, clusters, first_equal, similar_texts
from k3.data.splits import Split
from k3.data.spool import Spool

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
