"""JSON records: one to a line, spread over lines, or in an array, whatever the file is called."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from k3.chat.byte_level import encodable
from k3.data.read import limits
from k3.data.read.files import File
from k3.data.read.record import Broken, Place, Record, plain_key, plain_keys
from k3.data.read.streams import DAMAGE, text_chunks
from k3.errors import UserError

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


def json_records(file: File, keys: Collection[str]) -> Iterator[Record | Broken]:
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


def _record(cursor: _Cursor, place: Place, in_array: bool) -> Record | Broken:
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


def _checked(value: Any, raw: str, place: Place) -> Record | Broken:
    if len(raw) > limits.RECORD_SIZE:
        return Broken(place, limits.TOO_LARGE)
    if not raw.isascii() and DAMAGE.search(raw):
        return Broken(place, "damaged text")
    if _deeper(value, limits.NESTING):
        return Broken(place, limits.TOO_DEEP)
    if _SURROGATE.search(raw):
        value = json.loads(encodable(json.dumps(value, ensure_ascii=False)))
    if isinstance(value, dict):
        return Record(place, plain_keys(value))
    if isinstance(value, str | list):
        return Record(place, {"text" if isinstance(value, str) else "messages": value})
    return Broken(place, "not a record", raw[:40])


def _deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_deeper(p, levels - 1) for p in parts if isinstance(p, dict | list))
