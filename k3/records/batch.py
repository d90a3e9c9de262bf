"""Sequences of tokens: examples, packed batches, and the trajectories of episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.records.message import Message, Tool

# Sequences of tokens, alone and packed.

Grid = tuple[int, int, int]
Patches = tuple[NDArray[np.float32], Grid]


@dataclass(frozen=True)
class Images:
    """pixel_values: [patches, 3, 14, 14], with each image's frames, rows and columns."""

    pixel_values: Tensor
    grid_thws: Sequence[Grid]
    kept: tuple[int, int | None] = (0, None)
    """The range of their tokens that the batch has, where a batch was cut through an image."""

    @classmethod
    def pack(cls, images: Sequence[Patches]) -> Self | None:
        if not images:
            return None
        pixels, grids = zip(*images, strict=True)
        return cls(torch.from_numpy(np.concatenate(pixels)), grids)

    def to(self, device: torch.device) -> Self:
        return replace(self, pixel_values=self.pixel_values.to(device))


@dataclass(frozen=True)
class Example:
    """One sequence. Each array has an entry for each token but the first: how it is predicted."""

    tokens: Sequence[int] | NDArray[np.integer]
    weights: NDArray[np.float32] | None = None
    """Loss weights; None weighs every token 1."""
    pictures: Sequence[Patches] = ()
    experts: NDArray[np.int16] | None = None
    log_probs: NDArray[np.float32] | None = None
    advantages: NDArray[np.float32] | None = None
    joined: bool = False
    """Stays in one batch with the example before it."""
    reference_log_probs: NDArray[np.float32] | None = None
    teacher_tokens: NDArray[np.int64] | None = None
    teacher_log_probs: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end. Position `t` reads `tokens[t]` and predicts `targets[t]`."""

    tokens: Tensor
    cu_seqlens: Tensor
    """[sequences + 1]: where each starts. It stays on the CPU."""
    images: Images | None = None
    targets: Tensor = torch.empty(0, dtype=torch.int64)  # noqa: RUF009
    weights: Tensor = torch.empty(0)  # noqa: RUF009
    experts: Tensor | None = None
    """[tokens, MoE layers, top_k]: the routing to replay."""
    log_probs: Tensor | None = None
    """The targets' log-probabilities under the policy that sampled them."""
    advantages: Tensor | None = None
    reference_log_probs: Tensor | None = None
    """The targets' log-probabilities under the model that training started from."""
    teacher_tokens: Tensor | None = None
    """[tokens, k]: a teacher's likeliest next tokens."""
    teacher_log_probs: Tensor | None = None
    """[tokens, k]"""
    share_prefixes: bool = False
    """A model may compute once the start that a sequence has in common with the one before it."""

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], images: Images | None = None) -> Self:
        """Inputs alone."""
        tokens = np.concatenate([np.asarray(tokens, dtype=np.int64) for tokens in sequences])
        return cls(torch.from_numpy(tokens), offsets([len(s) for s in sequences]), images)

    @classmethod
    def pack(cls, examples: Sequence[Example]) -> Self:
        def join(parts: Sequence[NDArray[np.generic] | None]) -> Tensor | None:
            arrays = [part for part in parts if part is not None]
            return torch.from_numpy(np.concatenate(arrays)) if len(arrays) == len(parts) else None

        tokens = [np.asarray(example.tokens, dtype=np.int64) for example in examples]
        weights = [
            np.ones(len(e.tokens) - 1, np.float32) if e.weights is None else e.weights
            for e in examples
        ]
        return cls(
            tokens=torch.from_numpy(np.concatenate([t[:-1] for t in tokens])),
            cu_seqlens=offsets([len(t) - 1 for t in tokens]),
            images=Images.pack([image for e in examples for image in e.pictures]),
            targets=torch.from_numpy(np.concatenate([t[1:] for t in tokens])),
            weights=torch.from_numpy(np.concatenate(weights)),
            experts=join([e.experts for e in examples]),
            log_probs=join([e.log_probs for e in examples]),
            advantages=join([e.advantages for e in examples]),
            reference_log_probs=join([e.reference_log_probs for e in examples]),
            teacher_tokens=join([e.teacher_tokens for e in examples]),
            teacher_log_probs=join([e.teacher_log_probs for e in examples]),
        )

    def to(self, device: torch.device) -> Self:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "cu_seqlens"}
        moved: dict[str, Any] = {
            name: value.to(device)
            for name, value in values.items()
            if isinstance(value, Tensor | Images)
        }
        return replace(self, **moved)

    @property
    def sequences(self) -> Tensor:
        """[tokens]: the sequence that each position is in."""
        return torch.repeat_interleave(self.cu_seqlens.diff()).to(self.tokens.device)

    def ahead(self, values: Tensor, steps: int) -> Tensor:
        """`values[t + steps]` at each position `t`, and zero past the end of its sequence."""
        ends = self.cu_seqlens[1:].repeat_interleave(self.cu_seqlens.diff())
        outside = (torch.arange(len(ends)) + steps >= ends).to(values.device)
        return values.roll(-steps, 0).masked_fill(outside.view(-1, *[1] * (values.dim() - 1)), 0)

    def whole(self, values: Tensor) -> Tensor:
        """`values` at all the positions of `cu_seqlens`, of which a rank may hold only some."""
        return values


def offsets(lengths: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths]))


def positions(examples: Sequence[Example]) -> int:
    return sum(len(example.tokens) - 1 for example in examples)


def joined_runs(examples: Sequence[Example]) -> list[list[Example]]:
    """The examples in order, in the runs that must share a batch."""
    runs: list[list[Example]] = []
    for example in examples:
        if not runs or not example.joined:
            runs.append([])
        runs[-1].append(example)
    return runs


def micro_batches(examples: Sequence[Example], tokens: int) -> list[Batch]:
    """Packs the examples, in order, into batches of about equal size, at most `tokens` each.

    A longer example is never cut: it gets a batch of its own.
    """
    total = positions(examples)
    even = total / max(1, -(-total // tokens))
    groups: list[list[Example]] = []
    size = 0
    for run in joined_runs(examples):
        length = positions(run)
        if not groups or size >= even or size + length > tokens:
            groups.append([])
            size = 0
        groups[-1] += run
        size += length
    return [Batch.pack(group) for group in groups]


# One episode, as the tokens that were really sampled.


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
    """[tokens − 1, MoE layers, top_k]"""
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
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward function's own value, if the domain has such; None where it abstained."""
    logged: dict[str, Any] = field(default_factory=dict)
    """What they gave to `log_metric` and `log_extra`."""

    @property
    def abstained(self) -> bool:
        """No reward function gave a value. It is masked too, though nothing broke."""
        return bool(self.rewards) and all(value is None for value in self.rewards.values())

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
