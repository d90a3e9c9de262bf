"""Users' bytes as text. charset-normalizer says which encodings fit."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator

from charset_normalizer import CharsetMatch, from_bytes

DAMAGE = "\ufdd0"
"""Stands for bytes that the encoding does not allow. Unicode keeps it for such internal use."""
codecs.register_error("k3-damage", lambda error: (DAMAGE, getattr(error, "end", 0)))

_ENCODINGS = [
    *("utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5", "cp932", "euc_jp", "cp949"),
]
_SAMPLE = 4096
_TELLING = re.compile(rb"[\0\x80-\xff][^\n]{0,%d}" % _SAMPLE)


def decode(raw: bytes, name: str = "", declared: str | None = None) -> str:
    return "".join(decode_blocks([raw], name, declared))


def decode_blocks(
    blocks: Iterable[bytes], name: str = "", declared: str | None = None
) -> Iterator[str]:
    """With Unix line ends and no byte-order mark. With a `name`, a guess is warned of."""
    lines, decoder = io.IncrementalNewlineDecoder(None, translate=True), None
    for block in (blocks := iter(blocks)):
        if decoder:
            text = decoder.decode(block)
        elif block.isascii() and 0 not in block:
            text = block.decode()
        else:
            enough = len(block) + 2 * _SAMPLE  # For the sample to end with a whole character.
            while len(block) < enough and (more := next(blocks, b"")):
                block += more
            encoding = _encoding(_first_telling_line(block), declared)
            if name and not encoding.startswith("utf"):
                logging.getLogger(__name__).warning("%s: not UTF-8; read as %s", name, encoding)
            decoder = codecs.getincrementaldecoder(encoding)("k3-damage")
            text = decoder.decode(block).removeprefix("\ufeff")
        yield lines.decode(text)
    yield lines.decode(decoder.decode(b"", True) if decoder else "", True)


def _first_telling_line(block: bytes) -> bytes:
    """One line decides, so that a damaged byte further on costs its record and not the file."""
    line = _TELLING.search(block)
    assert line
    start = max(block.rfind(b"\n", 0, line.start()) + 1, line.start() - 256)
    # In no encoding does a character straddle a multiple of 4 that follows a byte below "0".
    ends = (end for end in range(line.end() + 3 & ~3, len(block), 4) if block[end - 1] < 0x30)
    return block[start & ~3 : next(ends, None)]


def _encoding(sample: bytes, declared: str | None) -> str:
    # The library's own first choice for a short line of UTF-8 or Windows-1252 is often another.
    def unlikeliness(fit: CharsetMatch) -> tuple[bool, float]:
        usual = (declared or "cp1252") in fit.could_be_from_charset
        return fit.encoding != "utf_8" or "\0" in str(fit)[:4], fit.chaos - 0.5 * usual

    candidates = [*_ENCODINGS, *filter(None, [declared])]
    fits = from_bytes(sample, threshold=100, cp_isolation=candidates, preemptive_behaviour=False)
    return min(fits, key=unlikeliness).encoding
