"""Reading a source's records: the broken ones, and the warnings about all that was not used."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from k3.config.data import Columns
from k3.config.section import MissingExtra
from k3.data.read.fields import Broken, FileRecord, plain_key
from k3.data.read.files import MAX_BROKEN, File, list_files
from k3.data.read.formats import arrow_records, csv_records, json_records
from k3.errors import UserError

T = TypeVar("T")

JSON = (".jsonl", ".ndjson", ".jsonlines", ".json")
CSV = (".csv", ".tsv")
ARROW = (".parquet", ".pq", ".arrow")
SHOWN, NAMED = 5, 30
"""Broken records, and unused fields, that a warning names."""

_ABOUT_A_DATASET = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass
class Reading:
    """The roles that a source's columns were given, and what its reader left or doubted."""

    columns: Columns = field(default_factory=dict)
    found: set[str] = field(default_factory=set)
    """Of those columns, the ones that some record has."""
    unused: Counter[str] = field(default_factory=Counter)
    doubts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The first place and value of each doubt."""

    def keys(self, usual: Collection[str]) -> set[str]:
        """By which a table's header is found."""
        return {*usual, *map(plain_key, self.columns)}

    def add(self, record: FileRecord) -> None:
        self.unused.update(record.unused())
        for doubt, value in record.doubts.items():
            self.doubts[doubt] += 1
            self.examples.setdefault(doubt, f"{record.place}: {doubt}" + f": {value}" * bool(value))

    def merge(self, other: "Reading") -> None:
        """In any order, since workers each read a part of a source."""
        self.columns = self.columns | other.columns
        self.found |= other.found
        self.unused += other.unused
        self.doubts += other.doubts
        for doubt, example in other.examples.items():
            self.examples[doubt] = min(example, self.examples.get(doubt, example))

    def warnings(self, source: str | Path) -> list[str]:
        found = [f"{self.examples[doubt]} ({_records(n)})" for doubt, n in self.doubts.items()]
        needed = (name for name, role in self.columns.items() if role != "ignore")
        if absent := [f"`{name}`" for name in needed if plain_key(name) not in self.found]:
            found.append(f"{source}: no record has {', '.join(absent)}, which `columns` names")
        if self.unused:
            common = sorted(self.unused.items(), key=lambda entry: (-entry[1], entry[0]))
            named = [f"`{name[:60]}` ({_records(n)})" for name, n in common[:NAMED]]
            more = f" and {len(common) - NAMED:,} more" * (len(common) > NAMED)
            found.append(
                f"{source}: not used: {', '.join(named)}{more}; "
                "in `columns`, give each a role, or the role `ignore`"
            )
        return found

    @contextmanager
    def reported(self, source: str | Path) -> Iterator[None]:
        """Warns after a failure too, which a misspelt column may explain."""
        try:
            yield
        finally:
            for warning in self.warnings(source):
                logging.getLogger(__name__).warning("%s", warning)


def _records(count: int) -> str:
    return f"{count:,} record{'s' * (count != 1)}"


def holds_records(file: File) -> bool:
    return file.suffix in (*JSON, *CSV, *ARROW) and not file.name.endswith(_ABOUT_A_DATASET)


def record_files(source: str | Path) -> list[File]:
    """A file that is named itself is read whatever it is called."""
    files = list_files(source)
    found = files if files[0].url == str(source) else list(filter(holds_records, files))
    if not found:
        raise UserError(f"{source}: holds no JSON, JSONL, CSV, TSV, Parquet or Arrow file")
    return found


def file_records(file: File, keys: Collection[str] = ()) -> Iterator[FileRecord | Broken]:
    """`keys` are those that the caller knows, by which a table's header is found."""
    if file.suffix in ARROW:
        return arrow_records(file)
    return csv_records(file, keys) if file.suffix in CSV else json_records(file, keys)


def parsed(
    records: Iterable[FileRecord | Broken],
    parse: Callable[[FileRecord], T],
    reason: str,
    reading: Reading | None = None,
) -> Iterator[T | Broken]:
    """A `UserError` from `parse` breaks that record alone."""
    for record in records:
        if isinstance(record, Broken):
            yield record
            continue
        if reading and reading.columns:
            record = record.with_columns(reading.columns)
            reading.found.update(k for k in record.columns if record.value(k) is not None)
        item: T | Broken
        try:
            item = parse(record)
            if reading:
                reading.add(record)
        except MissingExtra:
            raise
        except UserError as error:
            item = Broken(record.place, reason, str(error))
        except RecursionError:
            item = Broken(record.place, reason, "nested too deeply")
        yield item


def source_records(source: str | Path, keys: Collection[str] = ()) -> Iterator[FileRecord | Broken]:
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
    parse: Callable[[FileRecord], T],
    keys: Collection[str] = (),
    max_broken: float = MAX_BROKEN,
    columns: Columns | None = None,
) -> list[T]:
    """All that `parse` makes of a file, a folder, a glob or a URL. What it left is warned of."""
    reading = Reading(columns or {})
    items = parsed(source_records(source, reading.keys(keys)), parse, "not usable", reading)
    with reading.reported(source):
        return list(whole(items, source, max_broken))
