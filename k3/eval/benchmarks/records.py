"""A user's files as the data set of an `lm-eval` task."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import datasets
import pyarrow as pa

from k3.data.read.record import Record, plain_key, unpacked
from k3.data.read.records import CSV, read_records, record_files
from k3.errors import UserError

_NAME = re.compile(r"\w+")
_SPACED_NAME = re.compile(r"""\[\s*["']([\w -]+)["']\s*\]""")


def spellings(definitions: Iterable[str]) -> set[str]:
    """What a task's templates and code may call a column."""
    return {name for text in definitions for p in (_NAME, _SPACED_NAME) for name in p.findall(text)}


def data_set(files: Mapping[str, str], names: set[str]) -> datasets.DatasetDict:
    return datasets.DatasetDict({split: _split(source, names) for split, source in files.items()})


def _split(source: str, names: set[str]) -> datasets.Dataset:
    """k3's readers level the spelling of keys, so a column also gets each of the task's."""
    # A record that was set aside would change the benchmark, so none may be broken.
    records: list[Record] = read_records(source, lambda r: r, set(map(plain_key, names)), 0)
    table = any(file.suffix in CSV for file in record_files(source))
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record.fields):
        cells = [record.fields.get(key) for record in records]
        try:
            columns[key] = pa.array(_typed(cells) if table else cells)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(f"{source}: {key}: its values are of no one type: {error}") from None
    aliases = {
        name: columns[plain_key(name)] for name in sorted(names) if plain_key(name) in columns
    }
    return datasets.Dataset(pa.table(columns | aliases))


def _typed(cells: list[Any]) -> list[Any]:
    """A table holds only text. A column of indices or of JSON is meant as such."""
    if all(isinstance(c, str) and re.fullmatch(r"0|[1-9]\d{0,8}", c.strip()) for c in cells):
        return [int(cell) for cell in cells]
    nested = [unpacked(cell) for cell in cells]
    return cells if any(isinstance(value, str) for value in nested) else nested
