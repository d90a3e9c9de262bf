"""The records of users' files, and what becomes of broken ones."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from k3.config.extras import MissingExtra
from k3.data.read.csv_records import csv_records
from k3.data.read.files import File, list_files
from k3.data.read.json_records import json_records
from k3.data.read.limits import MAX_BROKEN
from k3.data.read.record import Broken, Record
from k3.errors import UserError

T = TypeVar("T")

JSON = (".jsonl", ".ndjson", ".jsonlines", ".json")
CSV = (".csv", ".tsv")
ARROW = (".parquet", ".pq", ".arrow")
SHOWN = 5
"""Broken records that a warning names."""

_ABOUT_A_DATASET = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def holds_records(file: File) -> bool:
    return file.suffix in (*JSON, *CSV, *ARROW) and not file.name.endswith(_ABOUT_A_DATASET)


def record_files(source: str | Path) -> list[File]:
    """A file that is named itself is read whatever it is called."""
    files = list_files(source)
    found = files if files[0].url == str(source) else list(filter(holds_records, files))
    if not found:
        raise UserError(f"{source}: holds no JSON, JSONL, CSV, TSV, Parquet or Arrow file")
    return found


def file_records(file: File, keys: Collection[str] = ()) -> Iterator[Record | Broken]:
    """`keys` are those that the caller knows, by which a table's header is found."""
    if file.suffix in ARROW:
        from k3.data.read.arrow_records import arrow_records

        return arrow_records(file)
    return csv_records(file, keys) if file.suffix in CSV else json_records(file, keys)


def parsed(
    records: Iterable[Record | Broken], parse: Callable[[Record], T], reason: str
) -> Iterator[T | Broken]:
    """A `UserError` from `parse` breaks that record alone."""
    for record in records:
        item: T | Broken
        try:
            item = record if isinstance(record, Broken) else parse(record)
        except MissingExtra:
            raise
        except UserError as error:
            item = Broken(record.place, reason, str(error))
        except RecursionError:
            item = Broken(record.place, reason, "nested too deeply")
        yield item


def source_records(source: str | Path, keys: Collection[str] = ()) -> Iterator[Record | Broken]:
    for file in record_files(source):
        yield from file_records(file, keys)


def whole(
    items: Iterable[T | Broken], source: str | Path, max_broken: float = MAX_BROKEN
) -> Iterator[T]:
    """Sets broken records aside with a warning, and fails at the end if they are too many."""
    total, count, first = 0, 0, []
    for total, item in enumerate(items, 1):
        if not isinstance(item, Broken):
            yield item
            continue
        if (count := count + 1) <= SHOWN:
            first.append(str(item))
        if hopeless(count, total):
            break
    check_broken(source, count, total, first[0] if first else "", max_broken)
    if count:
        logging.getLogger(__name__).warning(
            "%s: set aside %d of %d records\n  %s", source, count, total, "\n  ".join(first)
        )


def hopeless(broken: int, total: int) -> bool:
    """A file of the wrong kind is refused without being read to its end."""
    return broken == total >= 1000


def check_broken(source: str | Path, broken: int, total: int, first: str, share: float) -> None:
    if not total:
        raise UserError(f"{source}: holds no records")
    if broken > share * total or broken == total:
        raise UserError(
            f"{first} ({broken:,} of {total:,} records are broken, and max_broken is {share:g})"
        )


def read_records(
    source: str | Path,
    parse: Callable[[Record], T],
    keys: Collection[str] = (),
    max_broken: float = MAX_BROKEN,
) -> list[T]:
    """All that `parse` makes of a file, a folder, a glob or a URL."""
    items = parsed(source_records(source, keys), parse, "not usable")
    return list(whole(items, source, max_broken))
