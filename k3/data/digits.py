"""scikit-learn's 1,797 handwritten digits, from the UCI set by E. Alpaydin and C. Kaynak."""

import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from k3.records.message import Picture

SIDE = 28


@dataclass(frozen=True)
class Digit:
    picture: Picture
    label: int
    content: str
    """The original pixels, which decide the split."""


@functools.cache
def digits() -> list[Digit]:
    """Light on dark, enlarged from 8 × 8 to the area of one token."""
    from sklearn.datasets import load_digits  # A second of imports that text-only runs are spared.

    data, result = load_digits(), []
    for pixels, label in zip(data.images, data.target, strict=True):
        small = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        large = small.resize((SIDE, SIDE), Image.Resampling.BICUBIC).convert("RGB")
        result.append(Digit(Picture(np.asarray(large)[None]), int(label), small.tobytes().hex()))
    return result
