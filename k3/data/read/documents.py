"""What pretraining reads: documents in text, code, pages, web archives and records."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from charset_normalizer.utils import any_specified_encoding, iana_name

from k3.config.section import MissingExtra, needs_extra
from k3.data.read import files as limits
from k3.data.read.fields import TEXT, Broken, FileRecord, Place
from k3.data.read.files import File, list_files, open_bytes, text_chunks
from k3.data.read.records import Reading, file_records, holds_records, parsed, whole
from k3.encoding import DAMAGE, decode
from k3.errors import UserError

_MARKUP = ("text/html", "application/xhtml+xml")
OPEN_TAGS = 512
"""The time to parse a page grows with its size times its depth. Browsers stop here too."""
_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/<>]*+)([^<>]*+)>",
    re.DOTALL | re.IGNORECASE,
)
_NEVER_NEST = frozenset(
    """
    area base br col embed hr img input link meta param source track wbr
    a p li dd dt option tr td th tbody thead tfoot
    """.split()  # noqa: SIM905
)
_SHAPES = ("path", "circle", "ellipse", "line", "polygon", "polyline", "rect", "stop", "use")


def html_text(markup: str) -> str:
    """Without scripts, menus, headers and footers."""
    with needs_extra("data", "reading HTML"):
        from resiliparse.extract.html2text import extract_plain_text

    return extract_plain_text(markup, main_content=True, list_bullets=False, alt_texts=False)


def page(file: File) -> str | None:
    """None if it is too large."""
    with open_bytes(file) as stream:
        raw = stream.read(limits.RECORD_SIZE + 1)
    return _decoded(raw, None) if len(raw) <= limits.RECORD_SIZE else None


def warc_pages(file: File) -> Iterator[tuple[Place, str, bool] | Broken]:
    """Each response's text, and whether it is HTML. It is empty for an error or another type."""
    with needs_extra("data", "reading WARC"):
        from fastwarc.warc import ArchiveIterator, WarcRecordType

    payloads = (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion)
    number = 0
    with open_bytes(file) as stream:
        try:
            for record in ArchiveIterator(stream, parse_http=False, stream_detect=False):
                number += 1
                if record.record_type in payloads:
                    yield _payload(record, Place(file.url, number))
        except (OSError, ValueError) as error:
            raise UserError(f"{file.url}:{number + 1}: not valid WARC: {error}") from None


def _payload(record: Any, place: Place) -> tuple[Place, str, bool] | Broken:
    kind, charset = record.headers.get("Content-Type", "").partition(";")[0], None
    try:
        if record.is_http:
            record.parse_http(auto_decode="all", strict_mode=False)
            kind = record.http_content_type if record.http_headers.status_code == 200 else ""
            charset = record.http_charset
        if (kind := (kind or "").lower()) not in (*_MARKUP, "text/plain"):
            return place, "", False
        raw = b""
        while len(raw) <= limits.RECORD_SIZE and (block := record.reader.read(2**22)):
            raw += block
    except (OSError, ValueError) as error:
        return Broken(place, "not a readable response", str(error))
    if len(raw) > limits.RECORD_SIZE:
        return Broken(place, limits.TOO_LARGE)
    return place, _decoded(raw, charset), kind in _MARKUP


def _decoded(raw: bytes, charset: str | None) -> str:
    declared = iana_name(charset, strict=False) if charset else any_specified_encoding(raw)
    # Browsers read Latin-1 as Windows-1252, and so pages are written.
    return decode(raw, declared=None if declared == "latin_1" else declared).replace(
        DAMAGE, "\ufffd"
    )


def _too_deep(markup: str) -> bool:
    if markup.count("<") <= OPEN_TAGS:
        return False
    unclosed, depth, item = Counter[str](), 0, ""
    for _, closing, name, rest in _TAG.findall(markup):
        name = name.lower()
        # An item ends the one before it, unless that is of another kind of list.
        nests = not closing and item == "li" and name in ("dd", "dt")
        item = "" if closing else name if name in ("li", "dd", "dt") else item
        closed = name in _NEVER_NEST or (name in _SHAPES and rest.endswith("/"))
        if nests or (name and not closed):
            step = -min(1, unclosed[name]) if closing else 1
            unclosed[name] += step
            if (depth := depth + step) > OPEN_TAGS:
                return True
    return False


LICENCE_KEYS = ("license", "licence", "licenses", "detected_licenses", "max_stars_repo_licenses")
PART = 2**23
"""A text file of more characters is several records, which end at line breaks."""

_PLAIN = """
    txt text md markdown mdx rst tex org adoc py pyi pyx c h cc cpp cxx hpp cu cuh cs go rs java
    kt scala swift m js jsx mjs ts tsx vue css scss rb php pl lua r jl hs ml ex erl clj lisp
    dart zig lean f90 v sv asm sql sh bash ps1 cmake proto toml yaml yml svg
"""
PLAIN = frozenset(f".{ending}" for ending in _PLAIN.split())
HTML = (".html", ".htm", ".xhtml")
WARC = (".warc", ".wet")


@dataclass(frozen=True)
class Document:
    place: Place
    text: str
    licence: str = ""
    """As its record states it."""
    html: bool = False
    """Whether `text` is still markup. Extraction is slow, so a reader leaves it to the workers."""

    def extracted(self) -> "Document":
        return replace(self, text=html_text(self.text), html=False) if self.html else self


def document_files(source: str | Path) -> tuple[list[File], list[File]]:
    """Those that are read, and the rest. A file that is named itself is always read."""
    files = list_files(source)
    on_the_hub = str(source).startswith("hf://") and any(map(holds_records, files))

    def readable(file: File) -> bool:
        # A data set's card and loading script are no part of it.
        plain = file.suffix in PLAIN or file.suffix in (*HTML, *WARC)
        return holds_records(file) or (plain and not on_the_hub) or file.url == str(source)

    if not any(map(readable, files)):
        raise UserError(
            f"{source}: holds no text, code, HTML, WARC, JSON, CSV or Parquet file, "
            f"only such as {files[0].name}"
        )
    return list(filter(readable, files)), [file for file in files if not readable(file)]


def file_documents(file: File, reading: Reading | None = None) -> Iterator[Document | Broken]:
    """Damage costs a file of one document that document; in a file of many it is an error."""
    if holds_records(file):
        keys = reading.keys(TEXT) if reading else TEXT
        yield from parsed(file_records(file, keys), _document, "no text", reading)
    elif file.suffix in WARC:
        for found in warc_pages(file):
            yield found if isinstance(found, Broken) else _text(*found)
    else:
        started = False
        try:
            for document in _page(file) if file.suffix in HTML else _parts(file):
                started = True
                yield document
        except UserError as error:
            if started or isinstance(error, MissingExtra):
                raise
            cause = str(error).removeprefix(f"{file.url}: ")
            yield Broken(Place(file.url, 1), "not readable", cause)


def source_documents(
    source: str | Path, reading: Reading | None = None
) -> Iterator[Document | Broken]:
    files, unread = document_files(source)
    warn_of_unread(source, unread)
    for file in files:
        for document in file_documents(file, reading):
            yield document if isinstance(document, Broken) else document.extracted()


def read_documents(source: str | Path, max_broken: float = limits.MAX_BROKEN) -> list[Document]:
    """All that are not blank."""
    reading = Reading()
    documents = whole(source_documents(source, reading), source, max_broken)
    with reading.reported(source):
        return [document for document in documents if document.text.strip()]


def warn_of_unread(source: str | Path, unread: list[File]) -> None:
    if unread:
        logging.getLogger(__name__).warning(
            "%s: %d files are of no kind that is read, such as %s",
            *(source, len(unread), unread[0].name),
        )


def _document(record: FileRecord) -> Document | Broken:
    named = [key for key, role in record.columns.items() if role == "text"]
    if not any(key.partition(".")[0] in record.fields for key in named or TEXT):
        raise record.lacks(" or ".join(f"`{key}`" for key in (named or TEXT)[:2]))
    key = record.key(*TEXT)
    text = record.text(*TEXT) if key in (named or TEXT) else ""
    licence = record.get(*LICENCE_KEYS) or ""
    licence = " AND ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
    return _text(record.place, text, bool(text) and key == "html", licence)


def _text(place: Place, text: str, html: bool, licence: str = "") -> Document | Broken:
    if html and _too_deep(text):
        return Broken(place, f"HTML with over {OPEN_TAGS:,} tags open at once")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Document(place, text, licence, html)


def _page(file: File) -> Iterator[Document | Broken]:
    markup, place = page(file), Place(file.url, 1)
    yield Broken(place, limits.TOO_LARGE) if markup is None else _text(place, markup, html=True)


def _parts(file: File) -> Iterator[Document | Broken]:
    def part(text: str) -> Document | Broken:
        if DAMAGE in text:
            at = line + text.count("\n", 0, text.index(DAMAGE))
            return Broken(Place(file.url, at), "damaged text")
        return Document(Place(file.url, line), text)

    rest, line = "", 1
    for chunk in text_chunks(file):
        rest += chunk
        while len(rest) > PART:
            end = rest.rfind("\n", PART // 2, PART) + 1 or PART
            yield part(rest[:end])
            line, rest = line + rest.count("\n", 0, end), rest[end:]
    yield part(rest)
