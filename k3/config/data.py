"""What pretraining reads."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from k3.config.inputs import STANDARD_LIBRARY as STANDARD_LIBRARY
from k3.config.inputs import Files
from k3.config.section import Section


class DataConfig(Section):
    text: Files = STANDARD_LIBRARY
    """A folder or file of text or JSONL, or `python-stdlib` for this Python's own library."""
    max_bytes: PositiveInt | None = None
    """Keep a seeded sample of documents of at most this total size."""
    held_out: float = Field(0.02, gt=0, le=0.25)
    """Share of the documents in the validation split, and again in the test split."""
    drills: NonNegativeInt = 0
    """Generated documents of 200 arithmetic facts each, for `pretrain.phases.N.drill_tokens`."""
    pictures: Literal["digits"] | None = None
    """Captioned pictures: scikit-learn's handwritten digits, or none."""
