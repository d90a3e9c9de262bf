"""What rollouts, evaluation and chat ask of an engine: token ids in, token ids out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from k3.records.batch import Example, Patches

Finish = Literal["stop", "length", "paused"]


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_tokens: int
    pictures: Sequence[Patches] = ()


@dataclass(frozen=True)
class Sampling:
    stop: int
    """The token that ends a completion, and is part of it."""
    temperature: float = 1.0
    """0 is greedy."""
    seed: int = 0
    pause_at: float = 1.0
    """Once this share of a batch has finished, the rest end as `paused`."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: NDArray[np.float32]
    """Under the distribution that was sampled; when greedy, at temperature 1."""
    finish: Finish
    version: int
    """How many times the engine's weights had been loaded."""
    experts: NDArray[np.int16]
    """[tokens, MoE layers, chosen], for the prompt and all the completion but its last token."""
    passes: int
    """Forward passes of the target that it took."""


class Engine(Protocol):
    @property
    def batch_size(self) -> int:
        """Sequences that are decoded at once."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """The log-probability of each token but the first; 0 where the example's weight is 0."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Also empties every cache."""
