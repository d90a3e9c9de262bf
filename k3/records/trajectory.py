"""One episode, as the tokens that were really sampled."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from k3.records.batch import Example, Patches
from k3.records.message import Message, Tool


@dataclass
class Segment:
    """One context. `sampled`, `log_probs` and `versions` have an entry a token; 0 if given."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The round whose weights sampled each token."""
    pictures: list[Patches] = field(default_factory=list)
    experts: NDArray[np.int16] | None = None
    """[tokens − 1, MoE layers, chosen]"""
    messages: list[Message] = field(default_factory=list)
    """The conversation that the tokens spell. RL never trains on it."""
    replies: list[int] = field(default_factory=list)
    """The places of the sampled ones in `messages`."""
    tools: tuple[Tool, ...] = ()

    def add_given(self, tokens: list[int]) -> None:
        self._add(tokens, False, [0.0] * len(tokens), 0)

    def add_sampled(self, tokens: list[int], log_probs: list[float], version: int) -> None:
        self._add(tokens, True, log_probs, version)

    def add_experts(self, experts: NDArray[np.int16]) -> None:
        """New weights route the old tokens anew, but those keep the choice that sampled them."""
        known = self.experts
        self.experts = experts if known is None else np.concatenate([known, experts[len(known) :]])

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


@dataclass
class Trajectory:
    segments: list[Segment] = field(default_factory=list)
    """One, and one more each time that the harness replaced the history."""
    reward: float = 0.0
    """The verifier's and the judge's, before any budget."""
    failure: str | None = None
    """What broke, through no fault of the model. The episode is then masked: it has no reward."""
    parsed: list[bool] = field(default_factory=list)
    """Whether each reply was well formed."""
    spent: int = 0
    """Tokens that count against the domain's budget."""
    passes: int = 0
    entropy: float = 0.0
    """Summed over the sampled tokens."""

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def sampled(self) -> list[bool]:
        return [sampled for segment in self.segments for sampled in segment.sampled]

    def examples(self) -> list[Example]:
        return [segment.example() for segment in self.segments]

    def example(self) -> Example:
        return self.segments[0].example()
