"""One episode, as the tokens that were really sampled."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from k3.records.batch import Example, Patches


@dataclass
class Trajectory:
    """`sampled`, `log_probs` and `versions` have an entry for each token; 0 where it was given."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    pictures: list[Patches] = field(default_factory=list)
    experts: NDArray[np.int16] | None = None
    """[tokens − 1, MoE layers, chosen]"""
    reward: float = 0.0
    """The verifier's, before any budget."""
    parsed: list[bool] = field(default_factory=list)
    """Whether each reply was well formed."""
    spent: int = 0
    """Tokens that count against the domain's budget."""
    passes: int = 0

    def add_given(self, tokens: list[int]) -> None:
        self._add(tokens, False, [0.0] * len(tokens), 0)

    def add_sampled(self, tokens: list[int], log_probs: list[float], version: int) -> None:
        self._add(tokens, True, log_probs, version)

    def _add(self, tokens: list[int], sampled: bool, log_probs: list[float], version: int) -> None:
        self.tokens += tokens
        self.sampled += [sampled] * len(tokens)
        self.log_probs += log_probs
        self.versions += [version] * len(tokens)

    def example(self) -> Example:
        return Example(
            self.tokens,
            weights=np.array(self.sampled[1:], np.float32),
            pictures=self.pictures,
            experts=self.experts,
            log_probs=np.array(self.log_probs[1:], np.float32),
        )
