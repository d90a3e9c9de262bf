"""A model that is loaded to be measured, the problems that it answers, and its answers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from k3.chat import Renderer, load_renderer
from k3.config.compute import Compute
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs import Problem, Task
from k3.infer.results import ResultCache
from k3.infer.site import open_engine
from k3.model.causal import CausalLM
from k3.model.parallel.mesh import RankGroup
from k3.records.message import Image, Message, ToolCall
from k3.rl.episode import Episode
from k3.rl.judges import Judge
from k3.rl.rollout import Assignment, Player, require_sound
from k3.seeds import derive
from k3.train import loading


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
    """Their images are left empty."""
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """Each reward function's own."""
    tokens: Sequence[int] = ()
    """The whole episode's ids. An endpoint gives none."""


def _summary(episode: Episode) -> dict[str, Any]:
    """`EpisodeResult`'s fields in JSON."""
    played, sampled = episode.trajectory, episode.trajectory.sampled
    return {
        "reward": float(played.reward),
        "spent": played.spent,
        "written": sum(sampled),
        "prompt": [*sampled, True].index(True),
        "parsed": played.parsed,
        "messages": [_plain(m) for segment in played.segments for m in segment.messages],
        "rewards": played.rewards,
        "tokens": played.tokens,
    }


def _plain(message: Message) -> list[Any]:
    content: Any = message.content
    if not isinstance(content, str):
        content = [part if isinstance(part, str) else None for part in content]
    return [message.role, content, message.thinking, list(map(astuple, message.tool_calls))]


def _result(summary: dict[str, Any]) -> EpisodeResult:
    empty, messages = Image(np.zeros((0, 0, 0, 3), np.uint8)), []
    for role, content, thinking, calls in summary["messages"]:
        if not isinstance(content, str):
            content = tuple(empty if part is None else part for part in content)
        messages.append(Message(role, content, thinking, tuple(ToolCall(*call) for call in calls)))
    return replace(EpisodeResult(**summary), messages=messages)


class Evaluated(Protocol):
    """A model of ours, or one behind an endpoint."""

    def attempt(
        self, assignments: Sequence[Assignment], seed: int, temperature: float
    ) -> list[EpisodeResult]: ...


class Local(Player):
    def attempt(
        self, assignments: Sequence[Assignment], seed: int, temperature: float
    ) -> list[EpisodeResult]:
        played = self.summaries(assignments, seed, temperature, _summary)
        for assignment, (failure, _) in zip(assignments, played, strict=True):
            require_sound(assignment, failure)
        return [_result(summary) for _, summary in played]


@dataclass(frozen=True)
class LoadedModel:
    """This rank's shard of it. All ranks measure it together, and each gets all results."""

    model: CausalLM
    chat: Renderer
    compute: Compute
    judge: Judge | None = None
    cache: ResultCache = field(default_factory=ResultCache)

    @classmethod
    def load(
        cls,
        folder: Path,
        compute: Compute,
        judge: Judge | None = None,
        cache: ResultCache | None = None,
        *,
        master: bool = True,
    ) -> "LoadedModel":
        model = loading.frozen(folder, compute, master=master)
        return cls(model, load_renderer(folder), compute, judge, cache or ResultCache())

    @property
    def ranks(self) -> RankGroup:
        return self.model.mesh.world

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
        yield Local(engine, self.chat, self.sandbox, self.judge, self.ranks, self.cache)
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
