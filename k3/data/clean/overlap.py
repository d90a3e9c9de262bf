"""Finds text that overlaps an evaluation set."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from k3.data.clean.repair import repaired
from k3.data.clean.words import Hashes, Words
from k3.data.read import conversations, problems
from k3.data.read.documents import TEXT_KEYS, document_files, file_documents
from k3.data.read.record import Broken, Record
from k3.data.read.records import file_records, holds_records, whole

SPAN, SHORTEST = 13, 8
"""Words in a row. A shorter field must match whole, and one below `SHORTEST` is too common."""

_KEYS = problems.KEYS | conversations.KEYS | set(TEXT_KEYS)
# Tests are runs of small numbers, and the rest is shared by a set's records and by much else.
_NOT_CONTENT = frozenset({*problems.TESTS, "system", "tools", "functions"})


class EvaluationSets:
    def __init__(self, sources: Sequence[str]) -> None:
        self._places: list[str] = []
        found: dict[int, list[tuple[Hashes, int]]] = defaultdict(list)
        for source in sources:
            unmatchable = 0
            # A record that is set aside would go unprotected, so none may be broken.
            for place, texts in whole(_items(source), source, max_broken=0):
                fields = [w for text in texts if len(w := Words(repaired(text))) >= SHORTEST]
                unmatchable += not fields
                for words in fields:
                    n = min(SPAN, len(words))
                    found[n].append((words.grams(n), len(self._places)))
                self._places.append(place)
            if unmatchable:
                logging.getLogger(__name__).warning(
                    "%s: %d records have under %d words a field, and are not looked for",
                    *(source, unmatchable, SHORTEST),
                )
        self._tables = {}
        for n, parts in sorted(found.items()):
            grams, first = np.unique(np.concatenate([g for g, _ in parts]), return_index=True)
            owners = np.repeat([owner for _, owner in parts], [len(g) for g, _ in parts])
            self._tables[n] = grams, owners[first]

    def overlapping(self, words: Words) -> str | None:
        """The place of a record that the words overlap."""
        for n, (known, owners) in self._tables.items():
            grams = np.sort(words.grams(n))  # A sorted search stays in the cache.
            at = np.searchsorted(known, grams).clip(max=len(known) - 1)
            if len(hits := at[known[at] == grams]):
                return self._places[int(owners[hits].min())]
        return None


def _items(source: str) -> Iterator[tuple[str, list[str]] | Broken]:
    for file in document_files(source)[0]:
        for item in file_records(file, _KEYS) if holds_records(file) else file_documents(file):
            if isinstance(item, Broken):
                yield item
            else:
                content = item.fields if isinstance(item, Record) else item.extracted().text
                yield f"{file.name}:{item.place.line}", list(_strings(content))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and "system" not in (value.get("role"), value.get("from")):
        yield from _strings([part for key, part in value.items() if key not in _NOT_CONTENT])
    elif isinstance(value, list):
        for part in value:
            yield from _strings(part)
