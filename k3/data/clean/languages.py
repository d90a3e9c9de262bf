"""Which language a text is in, by CLD2."""

from collections.abc import Iterable
from typing import Any

from k3.config.extras import needs_extra
from k3.errors import UserError

SAMPLE = 2**14
_MODERN = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "un": "unknown"}


def language_of(text: str) -> str:
    cld2, middle = _cld2(), max(0, (len(text) - SAMPLE) // 2)
    try:
        reliable, _, found = cld2.detect(text[middle : middle + SAMPLE], isPlainText=True)
    except cld2.error:  # It refuses text with non-characters.
        return "unknown"
    code: str = found[0][1] if reliable else "un"
    return _MODERN.get(code, code)


def check_languages(codes: Iterable[str], key: str) -> None:
    for code in codes:
        if code not in {"unknown", *(_MODERN.get(c, c) for _, c in _cld2().LANGUAGES)}:
            raise UserError(f"{key}: `{code}` is no language code, such as en, de or zh")


def _cld2() -> Any:
    with needs_extra("data", "filtering by language"):
        import pycld2

    return pycld2
