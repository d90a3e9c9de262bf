"""What rollouts, evaluation and serving ask of an engine: token ids in, token ids out."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from k3.records.batch import Example, Patches
from k3.seeds import derive

if TYPE_CHECKING:
    from k3.infer.steering import Steerer
    from k3.model import CausalLM

Finish = Literal["stop", "length", "paused"]
Weights: TypeAlias = "CausalLM | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"
"""A model or a rank's shard of it, a `state_dict`, or what `checkpoint.stream.tensors` yields."""


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_tokens: int
    pictures: Sequence[Patches] = ()
    seed: int | None = None
    """Takes the place of `Sampling.seed`."""

    @property
    def claim(self) -> int:
        """The most tokens of KV cache that it can come to hold."""
        return len(self.tokens) + self.max_tokens


@dataclass(frozen=True)
class Sampling:
    stop: int | Collection[int]
    """The token, or any of the tokens, that ends a completion and is part of it."""
    temperature: float = 1.0
    """0 is greedy."""
    seed: int = 0
    """What is sampled depends on the seed and the tokens so far, never on the other requests."""
    pause_at: float = 1.0
    """Once this share of a `generate` call has finished, the rest end as `paused`."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position. vLLM refuses to report any
    that `top_p` or `top_k` may cut off."""
    steerer: "Steerer | None" = None
    """Changes the logits of one request. Only the built-in engine takes one."""
    score_prompt: bool = False
    """Only the built-in engine does. It then reads the whole prompt, whatever is cached."""
    needs_log_probs: bool = True
    """If not, they may be NaN."""

    @property
    def stop_ids(self) -> list[int]:
        return sorted(self.stop) if isinstance(self.stop, Collection) else [self.stop]


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: NDArray[np.float32]
    """At the sampling temperature, before `top_p` and `top_k`; when greedy, at temperature 1."""
    finish: Finish
    version: int
    """How many times the engine's weights had been loaded."""
    experts: NDArray[np.int16] | None
    """[tokens, MoE layers, top_k], for the prompt and all the completion but its last token.

    None for a `transformers` model, without a token, from `peek`, and from vLLM when paused.
    """
    passes: int
    """Forward passes of the target that it took."""
    entropies: NDArray[np.float32] | None = None
    """Of the distributions that `log_probs` come from, if the engine reports them."""
    cached: int = 0
    """Tokens of the prompt that the prefix cache supplied."""
    alternatives: list[dict[int, float]] = field(default_factory=list)
    """Log-probabilities of the likeliest tokens at each position, if they were asked for."""
    prompt_scores: list[dict[int, float]] = field(default_factory=list)
    """The same at temperature 1 for each token of the prompt but the first, that token's too."""


class Engine(Protocol):
    """Belongs to one thread. While a request is open, the model's weights must stand still."""

    @property
    def batch_size(self) -> int:
        """Sequences that are decoded at once; more wait their turn."""

    @property
    def pressure(self) -> float:
        """The share of the KV cache that open requests claim. Above 1, some of them wait."""

    def submit(self, request: Request, sampling: Sampling) -> int:
        """Opens a request and returns its ticket."""

    def step(self) -> dict[int, Completion]:
        """Advances the open requests by one pass, and returns those that it closed."""

    def peek(self, ticket: int, start: int = 0) -> Completion:
        """What an open request has written so far, from its token `start` on."""

    def pause(self, tickets: Sequence[int]) -> list[Completion]:
        """Closes open requests. To resume one, submit its prompt and its tokens as a new one."""

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """The log-probability of each token but the first; 0 where the example's weight is 0."""

    def load_weights(self, weights: Weights) -> None:
        """Also empties every cache, and wakes the engine. No request may be open.

        A stream is read a bucket at a time. All ranks call this, `sleep` and `close` together.
        """

    def sleep(self) -> None:
        """Gives the device's memory back, for a trainer to use. No request may be open."""

    def wake(self) -> None:
        """Takes the memory again, with the same weights and empty caches. So does `submit`."""

    def close(self) -> None:
        """Gives back all that the engine holds, for good. No request may be open."""
        self.sleep()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Runs requests to their end, each on a seed of its own. No other may be open."""
        tickets = [
            self.submit(request, replace(sampling, seed=derive(sampling.seed, index)))
            for index, request in enumerate(requests)
        ]
        done: dict[int, Completion] = {}
        while len(done) < len(tickets) * sampling.pause_at:
            done |= self.step()
        rest = [ticket for ticket in tickets if ticket not in done]
        done.update(zip(rest, self.pause(rest), strict=True))
        return [done[ticket] for ticket in tickets]


def require_idle(requests: Sized) -> None:
    if len(requests):
        raise RuntimeError(f"{len(requests)} requests are still open; pause them first")
