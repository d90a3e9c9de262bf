"""Reads the documents of a text or JSON file, however it was saved."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

from k3.data.sources import JSON_SUFFIXES
from k3.errors import UserError

MAX_FILE_BYTES = 2**30
TEXT_KEYS = ("text", "content")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A byte order mark in mid-file is left where two files were joined.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")


def read_documents(path: Path) -> list[str]:
    """A text file is one document; a JSON file has one for each record. Blank ones are dropped."""
    text = _decode(path)
    documents = _json_documents(path, text) if path.suffix.lower() in JSON_SUFFIXES else [text]
    return [document for document in documents if document.strip()]


def _decode(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(f"{path}: {size:,} bytes is over the limit of 1 GiB a file; split it")
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw:
        raise UserError(
            f"{path}: byte {raw.index(0)} is zero, so this is not text; save it as UTF-8"
        )
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Valid multi-byte sequences elsewhere mean damaged UTF-8, not a file in another encoding.
        if encoding != "utf-8-sig" or not raw.decode("utf-8", "ignore").isascii():
            line = raw.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}:{line}: damaged text: {error.reason}") from error
        text = raw.decode("cp1252", "replace")
    return _unix_lines(text)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_documents(path: Path, text: str) -> Iterator[str]:
    """One value after another, on a line each or spread over several; an array holds records."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while True:
        gap = _BETWEEN_RECORDS.match(text, position)
        assert gap is not None
        line, position = line + gap[0].count("\n"), gap.end()
        if position == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}:{line}: not valid JSON: {error}") from error
        except (RecursionError, ValueError) as error:
            raise UserError(
                f"{path}:{line}: JSON nested too deeply or a number too long"
            ) from error
        if isinstance(value, list):
            for index, record in enumerate(value, 1):
                yield _text_of(record, f"{path}:{line}: record {index}")
        else:
            yield _text_of(value, f"{path}:{line}")
        line, position = line + text.count("\n", position, end), end


def _text_of(record: object, place: str) -> str:
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        key = next((key for key in TEXT_KEYS if key in fields), None)
        if key is None:
            raise UserError(f'{place}: no "text" or "content" among the keys {list(record)[:8]}')
        record = "" if fields[key] is None else fields[key]
    if not isinstance(record, str):
        raise UserError(f"{place}: the text must be a string, not {json.dumps(record)[:40]}")
    # JSON can spell half of a surrogate pair, which no tokenizer can encode.
    return _unix_lines(record).encode("utf-8", "replace").decode()
