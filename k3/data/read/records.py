"""The records of JSON, CSV, Parquet and Arrow files, and what becomes of broken ones."""

import csv
import json
import logging
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from k3.chat.tokenizer import encodable
from k3.config.section import MissingExtra
from k3.data.read import files as limits
from k3.data.read.files import (
    DAMAGE,
    MAX_BROKEN,
    Broken,
    File,
    FileRecord,
    Place,
    list_files,
    plain_key,
    plain_keys,
    text_chunks,
)
from k3.errors import UserError

# Rows of a text table, as spreadsheets save them.

_SEPARATORS = ",;\t|"
_SAMPLED_LINES, _TITLE_ROWS = 200, 20


def csv_records(file: File, keys: Collection[str]) -> Iterator[FileRecord | Broken]:
    """The header is the row that names most of `keys`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_SIZE))
    lines = _lines(file)
    sample = list(islice(lines, _SAMPLED_LINES))
    layout = _layout(sample, keys, "\t" + _SEPARATORS if file.suffix == ".tsv" else _SEPARATORS)
    if layout is None:
        return
    separator, header_line, header = layout
    # Only the header can tell whether a space after a separator is layout or text.
    spaced = f"{separator} " in sample[header_line - 1]
    if twice := sorted({key for key in header if key in keys and header.count(key) > 1}):
        raise UserError(f"{file.url}:{header_line}: two columns are called `{twice[0]}`")
    for line, cells in _rows(chain(sample, lines), separator, spaced):
        place = Place(file.url, line)
        if line <= header_line or cells == ["```"]:
            continue
        if isinstance(cells, csv.Error):
            large = "field limit" in str(cells)
            yield Broken(place, limits.TOO_LARGE if large else "not valid CSV", str(cells))
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield Broken(place, "not valid CSV", f"{len(cells)} cells under {len(header)} columns")
        elif any(not cell.isascii() and DAMAGE.search(cell) for cell in cells):
            yield Broken(place, "damaged text")
        elif len(cells[0]) > 64 or _names(cells) != header:  # Joined files repeat their header.
            yield FileRecord(place, {k: v for k, v in zip(header, cells, strict=False) if k})


def _lines(file: File) -> Iterator[str]:
    rest, count = "", 0
    for chunk in text_chunks(file):
        *whole, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in whole)
        count += len(whole)
        if len(rest) > limits.RECORD_SIZE:
            raise UserError(f"{file.url}:{count + 1}: {limits.TOO_LARGE}")
    yield rest


def _rows(
    lines: Iterable[str], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Rows that are not blank. A quote that never closes costs its own line and no other."""
    source, number = iter(lines), 1
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, strict=True, skipinitialspace=spaced
            ):
                if any(cell.strip(" \t\n\xa0\ufeff\x1a") for cell in cells):
                    yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            # Most writers of tab-separated files quote nothing, so a quote there is just text.
            yield number, taken[0].rstrip("\n").split("\t") if separator == "\t" else error
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _layout(
    sample: list[str], keys: Collection[str], separators: str
) -> tuple[str, int, list[str]] | None:
    """The separator, and the header's line and names."""
    hint = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)
    best, layout = (0, False, 0, 0.0), None
    for separator in hint[1] if hint else separators:
        rows = [(n, row) for n, row in _rows(sample, separator, True) if isinstance(row, list)]
        for index, (line, cells) in islice(enumerate(rows), bool(hint), _TITLE_ROWS):
            names = _names(cells)
            known = len({name for name in names if name in keys})
            below = [len(row) == len(cells) for _, row in rows[index + 1 :]]
            several = sum(map(bool, names)) > 1
            fit = round(sum(below) / len(below), 1) if below else 0.0
            # Of two rows that name as much, the upper one is the header and the other its data.
            score = (known, several and fit >= 0.5, -line, fit)
            if layout is None or score > best:
                best, layout = score, (separator, line, names)
    return layout


def _names(cells: list[str]) -> list[str]:
    return [plain_key(cell[:100]).strip('"') for cell in cells]


# JSON records: one to a line, spread over lines, or in an array, whatever the file is called.

_DECODER = json.JSONDecoder(strict=False)
# A byte-order mark in mid-file is left where two files were joined, and 0x1A by DOS.
# Comments and Markdown fences between records come with whatever was pasted.
_GAP = re.compile(r"(?:[\s\ufeff\x1a,]+|(?://|#)[^\n]*\n|```\w*)*+")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPER = re.compile(
    r'\{\s*(?:"[^"\\]{0,64}"\s*:\s*(?:"[^"\\]{0,256}"|[-\w.]+)\s*,\s*){0,16}'
    r'"(?:data|records|rows|items|examples|instances|train)"\s*:\s*\[(?=\s*\{)',
    re.IGNORECASE,
)
_LOOKAHEAD = 2**14


def json_records(file: File, keys: Collection[str]) -> Iterator[FileRecord | Broken]:
    cursor = _Cursor(text_chunks(file))
    in_array = wrapped = bool(cursor.skip_gap()) and _enter_wrapper(cursor, keys)
    while first := cursor.skip_gap():
        place = Place(file.url, cursor.line)
        if first == "]" and in_array:
            cursor.advance(cursor.at + 1)
            if wrapped:
                _leave_wrapper(cursor, place)
            in_array = wrapped = False
        elif first == "[" and not in_array and _holds_records(cursor):
            cursor.advance(cursor.at + 1)
            in_array = True
        else:
            yield _record(cursor, place, in_array)
    if in_array:
        yield Broken(Place(file.url, cursor.line), "not valid JSON", "the array is cut short")


class _Cursor:
    """A window that slides over the text, and is never much larger than one record."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self.text, self.at, self.line = "", 0, 1
        self.indent: int | None = 0
        """Of the value at the cursor; None if it is not the first on its line."""

    def read_more(self) -> bool:
        """Doubles what lies ahead, so that a long record is parsed only a few times."""
        ahead, added = [self.text[self.at :]], 0
        for chunk in self._chunks:
            ahead.append(chunk)
            if (added := added + len(chunk)) > len(ahead[0]):
                break
        if added:
            self.text, self.at = "".join(ahead), 0
        return bool(added)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at, self.indent = to, None

    def skip_gap(self) -> str:
        """The next value's first character, or nothing at the end."""
        while True:
            gap, indent = _GAP.match(self.text, self.at), self.indent
            assert gap
            self.advance(gap.end())
            _, newline, margin = gap[0].rpartition("\n")
            if newline or indent is not None:
                self.indent = len(margin) + (0 if newline else indent or 0)
            if len(self.text) - self.at > _LOOKAHEAD or not self.read_more():
                return self.text[self.at : self.at + 1]

    def peek(self, offset: int = 0) -> tuple[Any, int]:
        """The value that starts so far ahead, and where it ends."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.at + offset)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + 16 > len(self.text)
                if cut and len(self.text) - self.at > limits.RECORD_SIZE:
                    raise OverflowError from None
                if not (cut and self.read_more()):
                    raise

    def skip_to(self, pattern: str) -> None:
        search = re.compile(pattern).search
        while not (found := search(self.text, self.at)):
            self.advance(max(self.at, len(self.text) - _LOOKAHEAD))
            if not self.read_more():
                break
        self.advance(found.start() if found else len(self.text))


def _enter_wrapper(cursor: _Cursor, keys: Collection[str]) -> bool:
    """An export such as `{"version": 2, "data": [...]}`, which may be too large to parse whole."""
    start = _WRAPPER.match(cursor.text, cursor.at)
    if not start or any(plain_key(key) in keys for key in re.findall(r'"([^"]*)"\s*:', start[0])):
        return False
    cursor.advance(start.end())
    return True


def _leave_wrapper(cursor: _Cursor, place: Place) -> None:
    cursor.skip_gap()
    cursor.text, cursor.at = "{" + cursor.text[cursor.at :], 0
    try:
        rest, end = cursor.peek()
    except (ValueError, OverflowError, RecursionError):
        raise UserError(f"{place}: not valid JSON after the array of records") from None
    for key, value in rest.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise UserError(f"{place}: `{key}` is a second array of records; keep one in a file")
    cursor.advance(end)


def _holds_records(cursor: _Cursor) -> bool:
    """An array of messages is one record, and `[notes]` on a line is a broken one."""
    gap = _GAP.match(cursor.text, cursor.at + 1)
    assert gap
    following = cursor.text[gap.end() : gap.end() + 1]
    if following != "{":
        return following in ('"', "[", "]") or "\n" in gap[0]
    try:
        keys = plain_keys(cursor.peek(gap.end() - cursor.at)[0]).keys()
    except (ValueError, OverflowError, RecursionError):
        return "\n" in gap[0]
    return not ({"role", "content"} <= keys or {"from", "value"} <= keys)


def _record(cursor: _Cursor, place: Place, in_array: bool) -> FileRecord | Broken:
    try:
        value, end = cursor.peek()
    except json.JSONDecodeError as error:
        near = error.doc[max(cursor.at, error.pos - 30) : error.pos + 10].partition("\n")[0]
        broken = Broken(place, "not valid JSON", f"{error.msg.removesuffix(' at')} near {near!r}")
    except ValueError:
        broken = Broken(place, "not valid JSON", "a number is too long")
    except OverflowError:
        broken = Broken(place, limits.TOO_LARGE)
    except RecursionError:
        broken = Broken(place, limits.TOO_DEEP)
    else:
        raw = cursor.text[cursor.at : end]
        if in_array or isinstance(value, dict | list) or _ends_its_line(cursor.text, end):
            cursor.advance(end)
            return _checked(value, raw, place)
        broken = Broken(place, "not valid JSON", repr(cursor.text[cursor.at : end + 20]))
    _skip_broken(cursor, broken, in_array)
    return broken


def _ends_its_line(text: str, end: int) -> bool:
    return not text[end : end + 80].partition("\n")[0].strip()


def _skip_broken(cursor: _Cursor, broken: Broken, in_array: bool) -> None:
    """The layout tells where the next record starts, when the syntax no longer can."""
    if in_array and cursor.indent is None:
        raise UserError(f"{broken}; the records after it on this line cannot be told apart")
    if cursor.text[cursor.at] in "{[" and _ends_its_line(cursor.text, cursor.at + 1):
        indent = cursor.indent or 0
        closing = rf"|\n[ \t]{{0,{max(0, indent - 1)}}}\]\s*\Z" if in_array else ""
        cursor.skip_to(rf"\n[ \t]{{0,{indent}}}[{{\[]{closing}")
    else:
        cursor.skip_to("\n")


def _checked(value: Any, raw: str, place: Place) -> FileRecord | Broken:
    if len(raw) > limits.RECORD_SIZE:
        return Broken(place, limits.TOO_LARGE)
    if not raw.isascii() and DAMAGE.search(raw):
        return Broken(place, "damaged text")
    if _deeper(value, limits.NESTING):
        return Broken(place, limits.TOO_DEEP)
    if _SURROGATE.search(raw):
        value = json.loads(encodable(json.dumps(value, ensure_ascii=False)))
    if isinstance(value, dict):
        return FileRecord(place, plain_keys(value))
    if isinstance(value, str | list):
        return FileRecord(place, {"text" if isinstance(value, str) else "messages": value})
    return Broken(place, "not a record", raw[:40])


def _deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_deeper(p, levels - 1) for p in parts if isinstance(p, dict | list))


# The records of users' files, and what becomes of broken ones.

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


def file_records(file: File, keys: Collection[str] = ()) -> Iterator[FileRecord | Broken]:
    """`keys` are those that the caller knows, by which a table's header is found."""
    if file.suffix in ARROW:
        return arrow_records(file)
    return csv_records(file, keys) if file.suffix in CSV else json_records(file, keys)


def parsed(
    records: Iterable[FileRecord | Broken], parse: Callable[[FileRecord], T], reason: str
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
) -> list[T]:
    """All that `parse` makes of a file, a folder, a glob or a URL."""
    items = parsed(source_records(source, keys), parse, "not usable")
    return list(whole(items, source, max_broken))


# Rows of Parquet files, and of the Arrow files in which `datasets` saves.

_ROWS = 64


def arrow_records(file: File) -> Iterator[FileRecord | Broken]:
    number = unpacked = 0
    with file.open() as stream:
        try:
            for batch in _batches(file, stream):
                limits.check_expansion(file.url, unpacked := unpacked + batch.nbytes, file.size)
                for index, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
                    place = Place(file.url, number := number + 1)
                    if min(batch.nbytes, batch.slice(index, 1).nbytes) > limits.RECORD_SIZE:
                        yield Broken(place, limits.TOO_LARGE)
                    else:
                        yield FileRecord(place, plain_keys({k: _own(v) for k, v in row.items()}))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{file.url}:{number + 1}: damaged or cut short: {error}") from None


def _batches(file: File, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    magic = stream.read(6)
    stream.seek(0)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif file.suffix == ".arrow":
        yield from pa.ipc.open_stream(stream)
    else:
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        limits.check_expansion(file.url, sum(g.total_byte_size for g in groups), file.size)
        yield from table.iter_batches(_ROWS, use_threads=False)


def _own(value: Any) -> Any:
    """A column of structs gives every row the keys of all others, as nulls."""
    if isinstance(value, dict):
        return {key: _own(part) for key, part in value.items() if part is not None}
    return [_own(part) for part in value] if isinstance(value, list) else value
