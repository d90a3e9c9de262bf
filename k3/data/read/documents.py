"""The documents in text, code, pages, web archives and record files."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from k3.config.extras import MissingExtra
from k3.data.read import limits
from k3.data.read.files import File, list_files
from k3.data.read.record import Broken, Place, Record, plain_key
from k3.data.read.records import file_records, holds_records, parsed, whole
from k3.data.read.streams import DAMAGE, text_chunks
from k3.data.read.web import html_text, page, warc_pages
from k3.errors import UserError

TEXT_KEYS = ("text", "content", "body", "document", "markdown", "code", "html")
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


def file_documents(file: File, field: str | None = None) -> Iterator[Document | Broken]:
    """Damage costs a file of one document that document; in a file of many it is an error."""
    if holds_records(file):
        keys = (plain_key(field),) if field else TEXT_KEYS
        yield from parsed(file_records(file, keys), partial(_document, keys), "no text")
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


def source_documents(source: str | Path, field: str | None = None) -> Iterator[Document | Broken]:
    files, unread = document_files(source)
    warn_of_unread(source, unread)
    for file in files:
        for document in file_documents(file, field):
            yield document if isinstance(document, Broken) else document.extracted()


def read_documents(source: str | Path, max_broken: float = limits.MAX_BROKEN) -> list[Document]:
    """All that are not blank."""
    documents = whole(source_documents(source), source, max_broken)
    return [document for document in documents if document.text.strip()]


def warn_of_unread(source: str | Path, unread: list[File]) -> None:
    if unread:
        logging.getLogger(__name__).warning(
            "%s: %d files are of no kind that is read, such as %s",
            *(source, len(unread), unread[0].name),
        )


def _document(keys: tuple[str, ...], record: Record) -> Document:
    if not record.fields.keys() & set(keys):
        raise record.lacks(" or ".join(f"`{key}`" for key in keys[:2]))
    text, licence = record.text(*keys), record.get(*LICENCE_KEYS) or ""
    licence = " AND ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
    document = _text(record.place, text, bool(text) and record.get("html") is text)
    return replace(document, licence=licence) if licence else document


def _text(place: Place, text: str, html: bool) -> Document:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Document(place, text, html=html)


def _page(file: File) -> Iterator[Document | Broken]:
    markup, place = page(file), Place(file.url, 1)
    yield Broken(place, limits.TOO_LARGE) if markup is None else _text(place, markup, html=True)


def _parts(file: File) -> Iterator[Document | Broken]:
    def part(text: str) -> Document | Broken:
        if not text.isascii() and (damage := DAMAGE.search(text)):
            at = line + text.count("\n", 0, damage.start())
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
