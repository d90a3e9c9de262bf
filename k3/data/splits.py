"""Splits that depend on content alone, so that nothing held out can also be trained on."""

from typing import Literal

from k3.seeds import derive

Split = Literal["train", "dev", "test"]
SPLITS: tuple[Split, ...] = ("train", "dev", "test")
HELD_OUT_PERCENT = 15


def split_of(content: str) -> Split:
    bucket = derive("split", content) % 100
    if bucket < HELD_OUT_PERCENT:
        return "test"
    return "dev" if bucket < 2 * HELD_OUT_PERCENT else "train"
