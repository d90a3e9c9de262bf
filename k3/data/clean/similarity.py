"""Signatures of texts and pictures, and the clusters of those that are alike.

Candidates agree in one band of their signatures, and are then compared in the whole of them.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from k3.chat.pictures import MAX_FRAMES
from k3.config.extras import needs_extra
from k3.data.clean.words import Hashes, Words
from k3.records.message import Picture

SHINGLE, PERMUTATIONS = 5, 128
RELATED = 0.5
"""The similarity from which two documents must share a split."""
PICTURE_BANDS, BAND_BITS = 96, 24
SAME_PICTURE = 0.88
"""The share of equal bits in the perceptual hashes of two copies."""

Signatures = NDArray[np.uint64]
"""[items, words]. Of a text, each word holds a band of four 16-bit minima."""
Indices = NDArray[np.int64]
Pairs = tuple[Indices, Indices, NDArray[np.float64]]
"""Two items, and their similarity."""

_CONSTANTS = np.array(
    [xxh3_64_intdigest(b"%d" % i) for i in range(PICTURE_BANDS * BAND_BITS)], np.uint64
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


def perceptual_hash(picture: Picture) -> Signatures:
    """256 bits of each of four frames; a still counts as four equal ones."""
    with needs_extra("data", "deduplicating pictures"):
        from imagehash import phash

    frames = [np.packbits(phash(_on_grey(frame), hash_size=16).hash) for frame in picture.frames]
    chosen = np.linspace(0, len(frames) - 1, MAX_FRAMES).round().astype(int)
    return np.concatenate([frames[index] for index in chosen]).view(np.uint64)


def _on_grey(frame: NDArray[np.uint8]) -> Image.Image:
    """An icon's shape may be in its alpha channel alone."""
    image = Image.fromarray(frame).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image)


def similar_texts(signatures: Signatures, items: Indices) -> Pairs:
    """Pairs of positions in `items`, with their estimated Jaccard similarity."""

    def jaccard(a: Signatures, b: Signatures) -> NDArray[np.float64]:
        return np.asarray((a.view(np.uint16) == b.view(np.uint16)).mean(axis=1))

    bands = (signatures[items, band] for band in range(signatures.shape[1]))
    return _verified(signatures, items, bands, jaccard, RELATED)


def similar_pictures(signatures: Signatures, items: Indices) -> Pairs:
    def agreement(a: Signatures, b: Signatures) -> NDArray[np.float64]:
        return np.asarray(1 - np.bitwise_count(a ^ b).mean(axis=1) / 64)

    def bands() -> Iterator[Hashes]:
        """Two hashes that only just look the same share one of these 99 times in 100."""
        hashes, odd = signatures[items], _CONSTANTS[: signatures.shape[1]] | np.uint64(1)
        bits = np.arange(64 * len(odd))
        for constants in _CONSTANTS.reshape(PICTURE_BANDS, BAND_BITS):
            mask = np.packbits(np.isin(bits, constants % np.uint64(len(bits)))).view(np.uint64)
            sampled = hashes & mask
            yield ((sampled ^ sampled >> np.uint64(32)) * odd).sum(axis=1)

    return _verified(signatures, items, bands(), agreement, SAME_PICTURE)


def _verified(
    signatures: Signatures,
    items: Indices,
    bands: Iterable[Hashes],
    similarity: Callable[[Signatures, Signatures], NDArray[np.float64]],
    least: float,
) -> Pairs:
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


def clusters(count: int, pairs: Pairs, least: float) -> Indices:
    """For each item, the first one that it is linked to, through pairs at least so similar."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    a, b, scores = pairs
    linked = scores >= least
    graph = coo_array((scores[linked], (a[linked], b[linked])), shape=(count, count))
    return first_equal(connected_components(graph, directed=False)[1])
