"""What a judge is."""

from collections.abc import Sequence
from typing import Protocol

from k3.envs import Work

Case = tuple[Work, ...]
"""Outputs for one task, in the order in which they are shown."""


class Judge(Protocol):
    def marks(self, cases: Sequence[Case]) -> list[list[float] | None]:
        """For each case, each output's mark from 0 to 1; None where the judge failed."""


def score(judge: Judge, works: Sequence[Work]) -> list[float | None]:
    """Each on its own, so that scores compare between models."""
    return [marks[0] if marks else None for marks in judge.marks([(work,) for work in works])]
