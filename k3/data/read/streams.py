"""A file as a stream of bytes or of text, however it was compressed and encoded."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from k3.config.extras import needs_extra
from k3.data.read.files import File
from k3.data.read.limits import check_expansion
from k3.errors import UserError

CHUNK = 2**20
DAMAGE = re.compile("[\udc80-\udcff]")
"""In decoded text, a byte that the file's encoding does not allow."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLE = 2**16
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
codecs.register_error("k3-damage", lambda error: ("\udcff", getattr(error, "end", 0)))


@contextmanager
def open_bytes(file: File) -> Iterator[BinaryIO]:
    """Compression is told by content, since downloads often gain or lose it under one name."""
    with file.open() as raw:
        packed = io.BufferedReader(_Counted(raw, file.url), _SAMPLE)
        magic = packed.peek(10)
        inner: Any
        if magic.startswith(b"\x1f\x8b"):
            inner = gzip.GzipFile(fileobj=packed)
        elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
            import pyarrow

            inner = pyarrow.CompressedInputStream(packed, "zstd")
        elif magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
            inner = bz2.BZ2File(packed)
        elif magic.startswith(b"\xfd7zXZ\0"):
            inner = lzma.LZMAFile(packed)  # noqa: SIM115
        else:
            yield packed
            return
        with inner:
            yield io.BufferedReader(_Counted(inner, file.url, packed.raw), _SAMPLE)


class _Counted(io.RawIOBase):
    def __init__(self, stream: Any, url: str, packed: "_Counted | None" = None) -> None:
        self._stream, self._url, self._packed, self._count = stream, url, packed, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"{self._url}: damaged or cut short after {self._count:,} bytes: {error}"
            ) from None
        buffer[: len(data)] = data
        self._count += len(data)
        if self._packed:
            check_expansion(self._url, self._count, self._packed.tell())
        return len(data)


def text_chunks(file: File) -> Iterator[str]:
    """With Unix line ends and without a byte-order mark."""
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(file) as stream:
        block = stream.read(CHUNK)
        encoding = _wide_or_marked(block)
        if encoding is None and _binary(block[:1024]):
            raise UserError(f"{file.url}: byte {block.index(0)} is zero, so this is not text")
        decoder = None
        while block:
            if decoder is None and (encoding or not block.isascii()):
                block += stream.read(_SAMPLE)
                encoding = encoding or _narrow(block, file.url)
                decoder = codecs.getincrementaldecoder(encoding)("k3-damage")
            yield lines.decode(decoder.decode(block) if decoder else block.decode())
            block = stream.read(CHUNK)
        yield lines.decode(decoder.decode(b"", True) if decoder else "", True)


def _binary(start: bytes) -> bool:
    """An export may leave a stray zero in text, but not among other control codes."""
    return 0 in start and 25 * len(_CONTROL.findall(start)) > len(start)


def _wide_or_marked(start: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
        return marked
    even, odd = start[:512:2], start[1:512:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if 2 * high.count(0) > len(high) > 1 and 20 * low.count(0) < len(low):
            return name
    return None


def _narrow(block: bytes, url: str) -> str:
    """Decided by the first bytes beyond ASCII. Later ones that do not fit count as damage."""
    text = codecs.getincrementaldecoder("utf-8")("k3-damage").decode(block)
    damaged = text.count("\udcff")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * damaged <= beyond_ascii and (beyond_ascii or len(block) > CHUNK):
        return "utf-8"
    # Western text has its accents one or two at a time; other scripts come in whole words.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    if 2 * sum(run for run in runs if run > 2) <= sum(runs):
        return "cp1252"
    with needs_extra("data", f"{url} is not UTF-8, and telling its encoding"):
        from resiliparse.parse.encoding import detect_encoding

    if not (guess := detect_encoding(block)) or codecs.lookup(guess).name == "utf-8":
        raise UserError(f"{url}: its encoding is unknown; save it as UTF-8")
    logging.getLogger(__name__).warning("%s: not UTF-8; read as %s", url, guess)
    return guess
