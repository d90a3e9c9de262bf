"""A model that is loaded to be measured, the problems that it answers, and its answers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from k3 import checkpoint
from k3.chat import Renderer, load_renderer
from k3.config.compute import Compute
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs import Problem, Task
from k3.infer.site import open_engine
from k3.model.causal import CausalLM
from k3.model.device import prepare
from k3.records.batch import Trajectory
from k3.records.message import Message
from k3.rl.judges import Judge
from k3.rl.rollout import Assignment, Player
from k3.seeds import derive


@dataclass(frozen=True)
class EpisodeResult:
    """What is kept of an episode. A count is NaN if an endpoint does not report it."""

    reward: float
    """NaN if every reward function abstained."""
    spent: float
    """Tokens that count against the domain's budget."""
    written: float = 0
    prompt: float = 0
    """Tokens that the first reply follows."""
    parsed: Sequence[bool] = ()
    messages: Sequence[Message] = ()
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """Each reward function's own."""
    tokens: Sequence[int] = ()
    """The whole episode's ids. An endpoint gives none."""

    @classmethod
    def of(cls, played: Trajectory) -> "EpisodeResult":
        sampled = played.sampled
        messages = [message for segment in played.segments for message in segment.messages]
        prompt = [*sampled, True].index(True)
        counts = played.spent, sum(sampled), prompt
        return cls(played.reward, *counts, played.parsed, messages, played.rewards, played.tokens)


class Evaluated(Protocol):
    """A model of ours, or one behind an endpoint."""

    def attempt(
        self, assignments: Sequence[Assignment], seed: int, temperature: float
    ) -> list[EpisodeResult]: ...


class Local(Player):
    def attempt(
        self, assignments: Sequence[Assignment], seed: int, temperature: float
    ) -> list[EpisodeResult]:
        return [EpisodeResult.of(played) for played in self.play(assignments, seed, temperature)]


@dataclass(frozen=True)
class LoadedModel:
    model: CausalLM
    chat: Renderer
    compute: Compute
    judge: Judge | None = None

    @classmethod
    def load(cls, folder: Path, compute: Compute, judge: Judge | None = None) -> "LoadedModel":
        model = checkpoint.load_frozen(folder, prepare(compute))
        return cls(model, load_renderer(folder), compute, judge)

    @property
    def sandbox(self) -> SandboxConfig:
        return self.compute.sandbox

    @property
    def effort(self) -> Effort | None:
        """What it is asked for on behalf of someone who names none."""
        return next((effort for effort in EFFORTS if effort == self.chat.default_effort), None)

    @contextmanager
    def playing(self, draft_tokens: int = 0) -> Iterator[Local]:
        """On the site's engine, which gives the device back afterwards, for the next model."""
        engine = open_engine(self.model, self.compute, draft_tokens)
        yield Local(engine, self.chat, self.sandbox, self.judge)
        engine.close()


@dataclass(frozen=True)
class Answers:
    """One episode for each problem."""

    attempts: list[EpisodeResult]

    @property
    def success(self) -> NDArray[np.float64]:
        """The reward: an environment's from 0 to 1, and reward functions' of any size."""
        return np.array([attempt.reward for attempt in self.attempts], float)

    @property
    def spent(self) -> NDArray[np.float64]:
        return np.array([attempt.spent for attempt in self.attempts], float)

    @property
    def written(self) -> NDArray[np.float64]:
        return np.array([attempt.written for attempt in self.attempts], float)

    @property
    def parsed(self) -> list[bool]:
        return [parsed for attempt in self.attempts for parsed in attempt.parsed]


@dataclass(frozen=True)
class EvalSet:
    task: Task
    problems: Sequence[Problem]

    def assignments(self, effort: Effort | None) -> list[Assignment]:
        return [Assignment(self.task, problem, effort) for problem in self.problems]

    def seed(self, effort: Effort | None) -> int:
        return derive("exam", self.task.domain, effort or "")

    def evaluate(self, model: Evaluated, effort: Effort | None, temperature: float) -> Answers:
        """An environment's reward counts as a share of its full marks, and no more than all."""
        attempts = model.attempt(self.assignments(effort), self.seed(effort), temperature)
        marks = (problem.full_marks for problem in self.problems)
        pairs = zip(attempts, marks, strict=True)
        return Answers([replace(a, reward=min(1.0, a.reward / f)) if f else a for a, f in pairs])
