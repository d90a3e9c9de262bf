"""Captioned pictures on disk."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from k3.records.message import Picture

FILE = "pictures.npz"


def write_captioned(folder: Path, pairs: Sequence[tuple[Picture, str]]) -> None:
    frames = {str(index): picture.frames for index, (picture, _) in enumerate(pairs)}
    captions = np.array([caption for _, caption in pairs], dtype=str)
    np.savez_compressed(folder / FILE, allow_pickle=False, captions=captions, **frames)


def read_captioned(folder: Path) -> list[tuple[Picture, str]]:
    with np.load(folder / FILE) as file:
        return [(Picture(file[str(i)]), str(text)) for i, text in enumerate(file["captions"])]
