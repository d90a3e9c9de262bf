"""Pages: their encoding, their main text, and the archives that crawlers keep them in."""

import codecs
from collections.abc import Iterator
from typing import Any

from k3.config.extras import needs_extra
from k3.data.read import limits
from k3.data.read.files import File
from k3.data.read.record import Broken, Place
from k3.data.read.streams import open_bytes
from k3.errors import UserError

_MARKUP = ("text/html", "application/xhtml+xml")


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
    """Valid UTF-8 is believed over any declaration, as those are often wrong."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        with needs_extra("data", "reading HTML"):
            from resiliparse.parse.encoding import bytes_to_str, detect_encoding

        return bytes_to_str(raw, charset or detect_encoding(raw, from_html_meta=True) or "cp1252")
