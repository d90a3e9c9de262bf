"""Documents, and BM25 search over them by SQLite's full-text index."""

import re
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import dataclass

MAX_WORDS = 64


@dataclass(frozen=True)
class Document:
    title: str
    text: str


class Library:
    def __init__(self, documents: Sequence[Document]) -> None:
        self.documents, self._lock = documents, threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute(
            "CREATE VIRTUAL TABLE pages USING fts5(title, text, content='', tokenize='porter')"
        )
        rows = ((number, d.title, d.text) for number, d in enumerate(documents))
        self._index.executemany("INSERT INTO pages(rowid, title, text) VALUES (?, ?, ?)", rows)

    def search(self, query: str, count: int, skip: int = 0) -> list[int]:
        """The best documents' numbers. The query is words, never the index's own syntax."""
        terms = list(dict.fromkeys(words(query).split()))[:MAX_WORDS]
        if not terms:
            return []
        with self._lock:
            found = self._index.execute(
                "SELECT rowid FROM pages WHERE pages MATCH ? "
                "ORDER BY bm25(pages, 4, 1), rowid LIMIT ? OFFSET ?",
                (" OR ".join(f'"{word}"' for word in terms), count, skip),
            )
            return [number for (number,) in found]


def words(text: str) -> str:
    """For comparing quotations, whatever their case, spacing and punctuation."""
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
