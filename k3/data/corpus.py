"""A deduplicated, split set of documents, and its files."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from k3.config.data import DataConfig
from k3.data.reader import read_documents
from k3.data.sources import source_files
from k3.data.splits import SPLITS, Split
from k3.errors import UserError
from k3.seeds import derive

LONGEST, SHORTEST = 2**17, 2**10
"""Bounds, in characters, on the length at which documents are cut."""


@dataclass(frozen=True)
class Corpus:
    splits: dict[Split, list[str]]
    duplicates: int
    unsampled: int


def build_corpus(config: DataConfig, seed: int) -> Corpus:
    read = [text for _, path in source_files(config.text) for text in read_documents(path)]
    distinct = list(dict.fromkeys(read))
    # Cutting long documents lets a corpus of one book have a held-out share too.
    total = min(sum(map(len, distinct)), config.max_bytes or math.inf)
    limit = int(min(LONGEST, max(SHORTEST, total * config.held_out)))
    parts = {part for text in distinct for part in _cut(text, limit)}
    documents = sorted(parts, key=lambda text: derive(seed, text))

    kept, size = [], 0
    for text in documents:
        size += len(text.encode())
        if size > (config.max_bytes or size):
            break
        kept.append(text)
    if len(kept) < len(SPLITS):
        raise UserError(
            f"data.text: {config.text} gives {len(kept)} distinct documents, and the train, "
            "development and test splits need one each; add text, or raise data.max_bytes"
        )
    held = max(1, round(config.held_out * len(kept)))
    splits: dict[Split, list[str]] = {
        "test": kept[:held],
        "dev": kept[held : 2 * held],
        "train": kept[2 * held :],
    }
    return Corpus(splits, len(read) - len(distinct), len(documents) - len(kept))


def _cut(text: str, limit: int) -> Iterator[str]:
    """Parts of at most `limit` characters, which end at a line break where there is one."""
    start = 0
    while len(text) - start > limit:
        end = text.rfind("\n", start + limit // 2, start + limit) + 1 or start + limit
        yield text[start:end]
        start = end
    yield text[start:]


def write_split(folder: Path, split: str, documents: list[str]) -> None:
    with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents)


def read_split(folder: Path, split: str) -> list[str]:
    with (folder / f"{split}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]
