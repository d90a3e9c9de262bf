"""Overlap between texts: deduplication by MinHash, and decontamination against evaluation sets.

Candidates agree in one band of their signatures, and are then compared in the whole of them.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from k3.chat.images import MAX_FRAMES
from k3.config.section import needs_extra
from k3.data.read import conversations, problems
from k3.data.read.documents import document_files, file_documents
from k3.data.read.fields import TESTS, TEXT, Broken, FileRecord
from k3.data.read.records import file_records, holds_records, whole
from k3.records.message import Image

# A text as hashed words. Repetition, quality, overlap and MinHash all work on these, in NumPy.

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


# Signatures of texts and images, and the clusters of those that are alike.

SHINGLE, PERMUTATIONS = 5, 128
RELATED = 0.5
"""The similarity from which two documents must share a split."""
IMAGE_BANDS, BAND_BITS = 96, 24
SAME_IMAGE = 0.88
"""The share of equal bits in the perceptual hashes of two copies."""

Signatures = NDArray[np.uint64]
"""[items, words]. Of a text, each word holds a band of four 16-bit minima."""
Indices = NDArray[np.int64]
SimilarPairs = tuple[Indices, Indices, NDArray[np.float64]]
"""Two items, and their similarity."""

_CONSTANTS = np.array(
    [xxh3_64_intdigest(b"%d" % i) for i in range(IMAGE_BANDS * BAND_BITS)], np.uint64
)
_A = _CONSTANTS[:PERMUTATIONS, None].astype(np.uint32) | np.uint32(1)
_AT_ONCE = 2**15


def minhash(words: Words, text: str) -> Signatures:
    """The low 16 bits of each minimum, which two unrelated texts share once in 65,536 times."""
    grams = (
        words.grams(min(SHINGLE, len(words))) if len(words) else Words(text.encode().hex()).grams(1)
    )
    shingles = (grams >> np.uint64(32)).astype(np.uint32)
    least = np.full(PERMUTATIONS, 2**32 - 1, np.uint32)
    for start in range(0, len(shingles), 1024):
        np.minimum(least, (_A * shingles[start : start + 1024]).min(axis=1), out=least)
    return least.astype(np.uint16).view(np.uint64)


def perceptual_hash(image: Image) -> Signatures:
    """256 bits of each of four frames; a still counts as four equal ones."""
    with needs_extra("data", "deduplicating images"):
        from imagehash import phash

    frames = [np.packbits(phash(_on_grey(frame), hash_size=16).hash) for frame in image.frames]
    chosen = np.linspace(0, len(frames) - 1, MAX_FRAMES).round().astype(int)
    return np.concatenate([frames[index] for index in chosen]).view(np.uint64)


def _on_grey(frame: NDArray[np.uint8]) -> PIL.Image.Image:
    """An icon's shape may be in its alpha channel alone."""
    image = PIL.Image.fromarray(frame).convert("RGBA")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "grey"), image)


def similar_texts(signatures: Signatures, items: Indices) -> SimilarPairs:
    """Pairs of positions in `items`, with their estimated Jaccard similarity."""

    def jaccard(a: Signatures, b: Signatures) -> NDArray[np.float64]:
        return np.asarray((a.view(np.uint16) == b.view(np.uint16)).mean(axis=1))

    bands = (signatures[items, band] for band in range(signatures.shape[1]))
    return _verified(signatures, items, bands, jaccard, RELATED)


def similar_images(signatures: Signatures, items: Indices) -> SimilarPairs:
    def agreement(a: Signatures, b: Signatures) -> NDArray[np.float64]:
        return np.asarray(1 - np.bitwise_count(a ^ b).mean(axis=1) / 64)

    def bands() -> Iterator[Hashes]:
        """Two hashes that only just look the same share one of these 99 times in 100."""
        hashes, odd = signatures[items], _CONSTANTS[: signatures.shape[1]] | np.uint64(1)
        bits = np.arange(64 * len(odd))
        for constants in _CONSTANTS.reshape(IMAGE_BANDS, BAND_BITS):
            mask = np.packbits(np.isin(bits, constants % np.uint64(len(bits)))).view(np.uint64)
            sampled = hashes & mask
            yield ((sampled ^ sampled >> np.uint64(32)) * odd).sum(axis=1)

    return _verified(signatures, items, bands(), agreement, SAME_IMAGE)


def _verified(
    signatures: Signatures,
    items: Indices,
    bands: Iterable[Hashes],
    similarity: Callable[[Signatures, Signatures], NDArray[np.float64]],
    least: float,
) -> SimilarPairs:
    """Each item meets only the first of its bucket, so a crowded bucket costs no square."""
    found, scores = np.empty(0, np.int64), np.empty(0)
    for keys in bands:
        first = first_equal(keys)
        later = np.flatnonzero(first != np.arange(len(items)))
        pairs = np.setdiff1d(first[later] * len(items) + later, found, assume_unique=True)
        for part in np.array_split(pairs, len(pairs) // _AT_ONCE + 1):
            a, b = np.divmod(part, max(1, len(items)))
            score = similarity(signatures[items[a]], signatures[items[b]])
            found = np.concatenate([found, part[score >= least]])
            scores = np.concatenate([scores, score[score >= least]])
    return *np.divmod(found, max(1, len(items))), scores


def first_equal(keys: NDArray[np.generic]) -> Indices:
    """For each key, the first position that holds it."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def clusters(count: int, pairs: SimilarPairs, least: float) -> Indices:
    """For each item, the first one that it is linked to, through pairs at least so similar."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    a, b, scores = pairs
    linked = scores >= least
    graph = coo_array((scores[linked], (a[linked], b[linked])), shape=(count, count))
    return first_equal(connected_components(graph, directed=False)[1])


# Unicode repair. It changes no quote, width or ligature, which mean something in code and CJK.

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


# Finds text that overlaps an evaluation set.

SPAN, SHORTEST = 13, 8
"""Words in a row. A shorter field must match whole, and one below `SHORTEST` is too common."""

_KEYS = problems.KEYS | conversations.KEYS | set(TEXT)
# Tests are runs of small numbers, and the rest is shared by a set's records and by much else.
_NOT_CONTENT = frozenset({*TESTS, "system", "tools", "functions"})


class EvaluationSets:
    def __init__(self, sources: Sequence[str]) -> None:
        self._places: list[str] = []
        found: dict[int, list[tuple[Hashes, int]]] = defaultdict(list)
        for source in sources:
            unmatchable = 0
            # A record that is set aside would go unprotected, so none may be broken.
            for place, texts in whole(_items(source), source, max_broken=0):
                fields = [w for text in texts if len(w := Words(repaired(text))) >= SHORTEST]
                unmatchable += not fields
                for words in fields:
                    n = min(SPAN, len(words))
                    found[n].append((words.grams(n), len(self._places)))
                self._places.append(place)
            if unmatchable:
                logging.getLogger(__name__).warning(
                    "%s: %d records have under %d words a field, and are not looked for",
                    *(source, unmatchable, SHORTEST),
                )
        self._tables = {}
        for n, parts in sorted(found.items()):
            grams, first = np.unique(np.concatenate([g for g, _ in parts]), return_index=True)
            owners = np.repeat([owner for _, owner in parts], [len(g) for g, _ in parts])
            self._tables[n] = grams, owners[first]

    def overlapping(self, words: Words) -> str | None:
        """The place of a record that the words overlap."""
        for n, (known, owners) in self._tables.items():
            grams = np.sort(words.grams(n))  # A sorted search stays in the cache.
            at = np.searchsorted(known, grams).clip(max=len(known) - 1)
            if len(hits := at[known[at] == grams]):
                return self._places[int(owners[hits].min())]
        return None


def _items(source: str) -> Iterator[tuple[str, list[str]] | Broken]:
    for file in document_files(source)[0]:
        for item in file_records(file, _KEYS) if holds_records(file) else file_documents(file):
            if isinstance(item, Broken):
                yield item
            else:
                content = item.fields if isinstance(item, FileRecord) else item.extracted().text
                yield f"{file.name}:{item.place.line}", list(_strings(content))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and "system" not in (value.get("role"), value.get("from")):
        yield from _strings([part for key, part in value.items() if key not in _NOT_CONTENT])
    elif isinstance(value, list):
        for part in value:
            yield from _strings(part)
