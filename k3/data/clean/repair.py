"""Unicode repair. It changes no quote, width or ligature, which mean something in code and CJK."""

import re
import unicodedata

_CONTROLS = bytes([*range(9), 11, *range(14, 32), 127])
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_INVISIBLE = re.compile("[\x80-\x9f\ufeff\ufdd0-\ufdef\ufff9-\ufffc\ufffe\uffff]")
_TRAIL = "\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore")
_SUSPECT = re.compile(f"[\xc2-\xf4][{_TRAIL}]|[\x80-\x9f]")
"""What UTF-8 looks like when read as Latin-1 or Windows-1252. It spares most lines from ftfy."""


def repaired(text: str) -> str:
    if not text.isascii():
        if _SUSPECT.search(text):
            from ftfy import fix_encoding

            lines = text.split("\n")
            text = "\n".join(fix_encoding(t) if _SUSPECT.search(t) else t for t in lines)
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    if "\x1b" in text:
        text = _COLOURS.sub("", text)
    return text.encode().translate(None, _CONTROLS).decode()
