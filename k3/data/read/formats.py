"""The records of JSON, CSV, Parquet and Arrow files. A broken one costs no other."""

import csv
import json
import math
import re
import reprlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain, groupby, islice
from typing import Any, BinaryIO

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from k3.chat.tokenizer import encodable
from k3.data.read import files as limits
from k3.data.read.fields import Broken, FileRecord, Place, plain_key
from k3.data.read.files import File, text_chunks
from k3.data.read.turns import is_message
from k3.encoding import DAMAGE
from k3.errors import UserError

NumberedLine = tuple[int, str]
"""A line with its number and its line break; of a very long line, a part."""

_SEPARATORS = ",;\t|"
_SAMPLED_LINES, _TITLE_ROWS = 200, 20

_DECODER = json.JSONDecoder(strict=False)
# A byte-order mark in mid-file is left where two files were joined, and 0x1A by DOS.
# Comments and Markdown fences between records come with whatever was pasted.
_GAP = re.compile(r"(?:[\s\ufeff\x1a]+|(?://|#)[^\n]*\n|```\w*)*+")
_OPENS_DOCUMENT = re.compile(r'\[\s*([\[\]{"]|\Z)|\{(?!.*\},?\Z)')
_WRAPPERS = ("data", "records", "rows", "items", "examples", "instances", "train")
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+'
_WHOLE_STRINGS = re.compile(rf'(?:[^"]*+{_STRING}")*+')
_HUGE_NUMBER = r"(?<!\d)\d{4000,}+"  # ijson crashes on an integer that Python will not convert.
_TOKEN = re.compile(rf'{_STRING}"?|NaN|-?Infinity|,(?=\s*[\]}}])|{_HUGE_NUMBER}')
_NOT_STRICT = re.compile(rf"NaN|Infinity|,\s*[\]}}]|[\0-\t\v-\x1f]|\\u[dD]|{_HUGE_NUMBER}")


def json_records(file: File, keys: Collection[str]) -> Iterator[FileRecord | Broken]:
    """One to a line, spread over lines, or in an array, whatever the file is called."""
    pieces = (piece for piece in _pieces(file) if not _GAP.fullmatch(piece[1]))
    head = list(islice(pieces, 2))
    if len(head) == 1 or (head and _OPENS_DOCUMENT.match(head[0][1].strip())):
        yield from _JsonDocument(file.url, chain(head, pieces), keys).records()
        return
    for number, line in _whole_lines(chain(head, pieces)):
        place = Place(file.url, number)
        yield from _json_line(place, line) if line else [Broken(place, limits.TOO_LARGE)]


def _json_line(place: Place, line: str) -> Iterator[FileRecord | Broken]:
    """One record, or two where files were joined without a line break."""
    at, line = 0, _TOKEN.sub(_strict_token, line) if re.search(r",\s*[\]}]", line) else line
    while (gap := _GAP.match(line, at + line.startswith(",", at))) and gap.end() < len(line):
        try:
            value, at = _DECODER.raw_decode(line, gap.end())
        except RecursionError:
            yield Broken(place, limits.TOO_DEEP)
            return
        except ValueError as error:
            column = getattr(error, "pos", 0)
            near = line[max(0, column - 30) : column + 10].rstrip()
            cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
            yield Broken(place, "not valid JSON", f"{cause} near {near!r}")
            return
        if not isinstance(value, dict | list) and line[at:].strip():
            yield Broken(place, "not valid JSON", reprlib.repr(line))
            return
        yield _record(place, value)


class _JsonDocument:
    """An array of records, an export that wraps one, or objects spread over lines.

    ijson is given a line at a time, so each of its events has a line's number.
    """

    def __init__(self, url: str, pieces: Iterator[NumberedLine], keys: Collection[str]) -> None:
        self._url, self._pieces, self._keys = url, pieces, keys
        self._events: Iterator[tuple[str, Any]] = iter(())
        self._piece: NumberedLine = (0, "")
        self._start: NumberedLine = (0, "")
        """Where the latest record began."""
        self._inside, self._size = False, 0
        self._opening = ""
        """What a new parser must read to stand in the same array."""

    def records(self) -> Iterator[FileRecord | Broken]:
        again: NumberedLine | None = next(self._pieces)
        while again:
            text = ijson.from_iter(self._strict(chain([again], self._pieces)))
            self._events = ijson.basic_parse(text, multiple_values=True, allow_comments=True)
            self._piece, self._inside, first = again, False, again
            try:
                yield from self._values()
                return
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                cause = str(error).partition("\n")[0].removeprefix("b'").partition("\\n")[0]
            number, line = self._piece
            if "premature EOF" in cause and not self._inside:
                yield Broken(Place(self._url, number + 1), "not valid JSON", "it is cut short")
                return
            begins = first[0] < number > self._start[0] and line.lstrip().startswith("{")
            if begins and not self._inside:  # Only a comma is missing, or is one too many.
                again = self._piece
                continue
            start, opening = self._start if self._inside else self._piece
            broken = Broken(Place(self._url, start), "not valid JSON", f"{cause} (line {number})")
            if self._opening and not re.match(r'\s*[{"]|\s*[^\[{}]*$', opening):
                raise UserError(f"{broken}; the records after it cannot be told apart")
            yield broken
            # The layout tells where the next record starts, when the syntax no longer can.
            margin = len(opening) - len(opening.lstrip())
            mark = re.escape(opening[margin]) if opening[margin] in '{["' else "{"
            following = re.compile(rf"\s{{0,{margin}}}{mark}")
            rest = chain([self._piece], self._pieces)
            again = next((p for p in rest if p[0] > start and following.match(p[1])), None)

    def _strict(self, pieces: Iterable[NumberedLine]) -> Iterator[bytes]:
        """ijson takes no NaN, which Python writes, nor a last comma or a raw tab, as people do."""
        yield self._opening.encode() + b" "
        held = ""
        for self._piece in pieces:
            text = held + self._piece[1].lstrip("\ufeff")
            self._size += len(self._piece[1])
            if text.endswith("\n"):
                cut = len(text.rstrip().removesuffix(","))
            elif len(text) > limits.RECORD_SIZE + 2 * limits.CHUNK:
                raise UserError(f"{self._url}:{self._piece[0]}: {limits.TOO_LARGE}")
            else:
                cut = next(_WHOLE_STRINGS.finditer(text)).end()
            text, held = text[:cut], text[cut:].strip("\n")
            text = _TOKEN.sub(_strict_token, text) if _NOT_STRICT.search(text) else text
            yield text.encode() + b"\n"

    def _values(self) -> Iterator[FileRecord | Broken]:
        for event, value in self._events:
            if event == "start_array":
                yield from self._array("[", self._events)
            elif event == "start_map":
                yield from self._object()
            else:
                yield _record(Place(self._url, self._piece[0]), value)

    def _array(
        self, opening: str, events: Iterable[tuple[str, Any]]
    ) -> Iterator[FileRecord | Broken]:
        """Its items are records, unless they are the messages of one."""
        messages: list[Any] = []
        outer, self._opening = self._piece, opening
        for event, value in events:
            if event == "end_array":
                break
            if not messages:
                self._start, self._inside, self._size = self._piece, True, 0
            value = self._value(event, value)
            if messages or is_message(value):
                self._start, self._opening = outer, ""
                messages += [value] if self._size <= limits.RECORD_SIZE else []
            else:
                yield self._finished(value)
        self._opening = ""
        if messages:
            yield self._finished(messages)

    def _object(self) -> Iterator[FileRecord | Broken]:
        """A record, or an export such as `{"version": 2, "data": [...]}`."""
        self._start, self._inside, self._size = self._piece, True, 0
        fields: dict[str, Any] = {}
        wraps = False
        while (key := next(self._events)[1]) is not None:
            event, value = next(self._events)
            ahead = [next(self._events)] if event == "start_array" else []
            of_objects = bool(ahead) and ahead[0][0] == "start_map"
            if of_objects and wraps:
                raise UserError(
                    f"{self._url}:{self._piece[0]}: `{key}` is a second array of records; "
                    "keep one in a file"
                )
            if of_objects and plain_key(key) in _WRAPPERS and not self._knows(fields):
                wraps = True
                yield from self._array('{"data": [', chain(ahead, self._events))
            else:
                fields[key] = self._value(event, value, ahead)
        if not wraps:
            yield self._finished(fields)

    def _knows(self, fields: dict[str, Any]) -> bool:
        return any(plain_key(key) in self._keys for key in fields)

    def _value(self, event: str, value: Any, ahead: Iterable[tuple[str, Any]] = ()) -> Any:
        """Past a limit it is read to its end, but no more of it is kept."""
        builder, depth, deepest = ijson.ObjectBuilder(), 0, 0
        for name, part in chain([(event, value)], ahead, self._events):
            if deepest <= limits.NESTING and self._size <= limits.RECORD_SIZE:
                builder.event(name, part)
            depth += name.startswith("start") - name.startswith("end")
            deepest = max(deepest, depth)
            if not depth:
                break
        return getattr(builder, "value", None)

    def _finished(self, value: Any) -> FileRecord | Broken:
        place, self._inside = Place(self._url, self._start[0]), False
        too_large = self._size > limits.RECORD_SIZE
        return Broken(place, limits.TOO_LARGE) if too_large else _record(place, value)


def _strict_token(token: re.Match[str]) -> str:
    if token[0].isdecimal():
        return "?"
    if not token[0].startswith('"'):
        return "" if token[0] == "," else "null"
    try:
        return json.dumps(encodable(_DECODER.decode(token[0])))
    except ValueError:
        return token[0]


def csv_records(file: File, keys: Collection[str]) -> Iterator[FileRecord | Broken]:
    """The header is the row that names most of `keys`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_SIZE))
    lines = _csv_lines(file)
    sample = list(islice(lines, _SAMPLED_LINES))
    layout = sample and _layout(
        sample, keys, "\t" + _SEPARATORS if file.suffix == ".tsv" else _SEPARATORS
    )
    if not layout:
        return
    separator, header_line, written = layout
    header = _names(written)
    spelled = {key: cell.strip('" \xa0\ufeff') for key, cell in zip(header, written, strict=True)}
    # Only the header can tell whether a space after a separator is layout or text.
    spaced = f"{separator} " in sample[header_line - 1]
    if twice := sorted({key for key in header if key in keys and header.count(key) > 1}):
        raise UserError(f"{file.url}:{header_line}: two columns are called `{twice[0]}`")
    for line, cells in _rows(chain(sample, lines), separator, spaced, file.url):
        place = Place(file.url, line)
        if line <= header_line or cells == ["```"]:
            continue
        if isinstance(cells, csv.Error):
            large = "field limit" in str(cells)
            yield Broken(place, limits.TOO_LARGE if large else "not valid CSV", str(cells))
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield Broken(place, "not valid CSV", f"{len(cells)} cells under {len(header)} columns")
        elif any(DAMAGE in cell for cell in cells):
            yield Broken(place, "damaged text")
        elif len(cells[0]) > 64 or _names(cells) != header:  # Joined files repeat their header.
            fields = {key: cell for key, cell in zip(header, cells, strict=False) if key}
            yield FileRecord(place, fields, spelled, separator)


def _csv_lines(file: File) -> Iterator[str]:
    for number, line in _whole_lines(_pieces(file)):
        if line is None:
            raise UserError(f"{file.url}:{number}: {limits.TOO_LARGE}")
        yield line


def _rows(
    lines: Iterable[str], separator: str, spaced: bool, url: str = ""
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Rows that are not blank. A quote that never closes costs its own line and no other."""
    source, number = iter(lines), 1
    again: deque[str] = deque()
    taken: list[str] = []
    reread = 0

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
            # Were every line to open a quote anew, reading again would take quadratic time.
            if (reread := reread + len(taken)) > 4 * (number + len(taken)) + _SAMPLED_LINES**2:
                raise UserError(f"{url}:{number}: too many quotes are never closed") from None
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _layout(
    sample: list[str], keys: Collection[str], separators: str
) -> tuple[str, int, list[str]] | None:
    """The separator, and the header's line and cells."""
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
                best, layout = score, (separator, line, cells)
    return layout


def _names(cells: list[str]) -> list[str]:
    return [plain_key(cell[:100]).strip('"') for cell in cells]


def arrow_records(file: File) -> Iterator[FileRecord | Broken]:
    number = unpacked = 0
    with file.open() as stream:
        try:
            for batch in _batches(file, stream):
                batch.validate(full=True)  # Arrow trusts a file's offsets, and aborts on bad ones.
                limits.check_expansion(file.url, unpacked := unpacked + batch.nbytes, file.size)
                for index, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
                    place = Place(file.url, number := number + 1)
                    if min(batch.nbytes, batch.slice(index, 1).nbytes) > limits.RECORD_SIZE:
                        yield Broken(place, limits.TOO_LARGE)
                    else:
                        yield _record(place, row, from_arrow=True)
        except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
            cause = str(error) or "it declares a part that is larger than memory"
            raise UserError(f"{file.url}:{number + 1}: damaged or cut short: {cause}") from None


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
        yield from table.iter_batches(64, use_threads=False)


def _pieces(file: File) -> Iterator[NumberedLine]:
    number, rest = 1, ""
    for chunk in text_chunks(file):
        *lines, rest = (rest + chunk).split("\n")
        yield from ((number + index, f"{line}\n") for index, line in enumerate(lines))
        number += len(lines)
        if len(rest) > limits.CHUNK:
            # What goes on from here starts with no sign that could pass for a comment's.
            cut = len(rest.rstrip("#/` \t")[:-1]) or len(rest) - 1
            yield number, rest[:cut]
            rest = rest[cut:]
    if rest:
        yield number, f"{rest}\n"


def _whole_lines(pieces: Iterable[NumberedLine]) -> Iterator[tuple[int, str | None]]:
    """None for a line that is too large."""
    for number, group in groupby(pieces, key=lambda piece: piece[0]):
        parts, size = [], 0
        for _, part in group:
            if (size := size + len(part)) <= limits.RECORD_SIZE:
                parts.append(part)
        yield number, "".join(parts) if size <= limits.RECORD_SIZE else None


def _record(place: Place, value: Any, from_arrow: bool = False) -> FileRecord | Broken:
    try:
        value = _plain(value, limits.NESTING, from_arrow)
    except UserError as error:
        return Broken(place, str(error))
    if isinstance(value, dict):
        return FileRecord.of(place, value)
    if isinstance(value, str | list):
        return FileRecord(place, {"text" if isinstance(value, str) else "messages": value})
    return Broken(place, "not a record", reprlib.repr(value))


def _plain(value: Any, levels: int, from_arrow: bool) -> Any:
    """As strict JSON would hold it, but for an image's bytes. NaN is a missing value."""
    if isinstance(value, str):
        if DAMAGE in value:
            raise UserError("damaged text")
        return value if value.isascii() else encodable(value)
    if isinstance(value, dict | list | tuple) and not levels:
        raise UserError(limits.TOO_DEEP)
    if isinstance(value, dict):
        # A column of structs gives every row the keys of all others, as nulls.
        padded = from_arrow and levels < limits.NESTING
        return {
            _plain(str(key), 0, False): _plain(part, levels - 1, from_arrow)
            for key, part in value.items()
            if not (padded and part is None)
        }
    if isinstance(value, list | tuple):
        return [_plain(part, levels - 1, from_arrow) for part in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, datetime) and not value.tzinfo and value.time() == time():
        value = value.date()  # Arrow makes a timestamp of any text that looks like a day.
    if isinstance(value, date | time):
        return value.isoformat()
    return value if isinstance(value, int | bytes | None) else str(value)
