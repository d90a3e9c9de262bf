"""A text as hashed words. Repetition, quality, overlap and MinHash all work on these, in NumPy."""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Hashes = NDArray[np.uint64]

_FOLD = bytes(b if b > 127 else ord(chr(b).lower()) if chr(b).isalnum() else 32 for b in range(256))
_PUNCTUATION = re.compile("[\x80-\xbf×÷\u2000-\u2bff\u3000-\u303f\ufe00-\ufe6f]")
# Thai, Lao, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Words:
    """Blind to letter case, punctuation and spacing."""

    def __init__(self, text: str) -> None:
        self.unspaced = False
        if not text.isascii():
            text = _PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).lower())
            text, characters = _UNSPACED.subn(r" \g<0> ", text)
            self.unspaced = 10 * characters > len(text)
        self.words = text.encode().translate(_FOLD).split()
        self._grams = [np.fromiter(map(xxh3_64_intdigest, self.words), np.uint64, len(self.words))]

    def __len__(self) -> int:
        return len(self.words)

    def grams(self, n: int) -> Hashes:
        """A hash of the `n` words that start at each position."""
        grams = self._grams
        while len(grams) < n:
            grams.append(grams[-1][:-1] * _ODD + grams[0][len(grams) :])
        return grams[n - 1]
