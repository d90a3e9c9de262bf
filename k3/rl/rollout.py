"""Plays episodes to their end under one model, to measure it or for rejection sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from k3.chat import Renderer, message_to_openai, tool_to_openai
from k3.config.rl import RolloutsConfig
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import Effort
from k3.envs import InfrastructureError, Problem, Task
from k3.infer.engine import Engine
from k3.model.parallel.mesh import RankGroup
from k3.records.batch import Segment, Trajectory
from k3.rl.episode import Assignment, Episode, RolloutScheduler, score_rewards
from k3.rl.hosts import open_hosts
from k3.rl.judges import Judge, score
from k3.seeds import derive

__all__ = ["Assignment", "Player"]

ATTEMPTS = 3


@dataclass(frozen=True)
class Player:
    engine: Engine
    chat: Renderer
    sandbox: SandboxConfig | None = None
    judge: Judge | None = None
    """Without one, a verifier's part counts for the whole, and what has none scores 0."""
    ranks: RankGroup = RankGroup()  # noqa: RUF009
    """Those that call `play` together. Each plays a share of the episodes, and gets them all."""

    def play(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Trajectory]:
        """Raises if an episode fails however often it is played.

        So each has a true reward, or NaN if every reward function abstained.
        """
        shares = self.ranks.gather(
            [e.trajectory for e in self.episodes(assignments, seed, temperature)]
        )
        trajectories = [trajectory for share in shares for trajectory in share]
        for assignment, trajectory in zip(assignments, trajectories, strict=True):
            if _failed(trajectory):
                raise InfrastructureError(
                    f"an episode of {assignment.problem.source.name} failed {ATTEMPTS} times: "
                    f"{trajectory.failure}"
                )
        return trajectories

    def episodes(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Episode]:
        """An episode that fails is played again, and stays masked if it keeps failing."""
        own = self.ranks.share(len(assignments))
        episodes = [Episode(assignments[index], derive(seed, index)) for index in own]
        self._finish(episodes, temperature)
        for _ in range(ATTEMPTS - 1):
            # On the same seed, so that a failure does not change what is sampled.
            again = {e: Episode(e.assignment, e.seed) for e in episodes if _failed(e.trajectory)}
            self._finish(list(again.values()), temperature)
            episodes = [again.get(episode, episode) for episode in episodes]
        return episodes

    def _finish(self, episodes: list[Episode], temperature: float) -> None:
        if not episodes:
            return
        groups = [list(group) for _, group in groupby(episodes, lambda e: id(e.assignment.problem))]
        with open_hosts(self.sandbox) as hosts:
            passes = RolloutsConfig().tool_passes
            scheduler = RolloutScheduler(self.engine, self.chat, hosts, temperature, passes)
            for _ in scheduler.play(groups):
                pass
        score_rewards(episodes)
        judged = [episode for episode in episodes if episode.work]
        if self.judge:
            marks = score(self.judge, [episode.work for episode in judged if episode.work])
            for episode, mark in zip(judged, marks, strict=True):
                episode.credit(mark)
        else:
            for episode in judged:
                if episode.work and episode.work.share < 1:
                    episode.credit_unjudged()


def _failed(trajectory: Trajectory) -> bool:
    return bool(trajectory.failure) and not trajectory.abstained


@dataclass(frozen=True)
class Selection:
    samples: int
    """Episodes for each problem."""
    keep: int
    """Most that are kept of them, the best first."""
    min_reward: float
    temperature: float


@dataclass(frozen=True)
class Collected:
    kept: list[Episode]
    accepted: int
    masked: int


def collect(
    player: Player,
    task: Task,
    problems: Sequence[Problem],
    effort: Effort | None,
    selection: Selection,
    seed: int,
) -> Iterator[Collected]:
    """For each problem, the episodes that its verifier accepts.

    Among equals the first is kept, so that lengths stay as sampled.
    """
    k = selection.samples
    assignments = [Assignment(task, problem, effort) for problem in problems for _ in range(k)]
    played = player.episodes(assignments, seed, selection.temperature)
    for first in range(0, len(played), k):
        scored = [e for e in played[first : first + k] if not e.trajectory.failure]
        good = [e for e in scored if e.trajectory.reward >= selection.min_reward]
        good.sort(key=lambda episode: -episode.trajectory.reward)
        distinct = {tuple(episode.trajectory.tokens): episode for episode in good}
        yield Collected(list(distinct.values())[: selection.keep], len(good), k - len(scored))


def records(episode: Episode) -> list[dict[str, Any]]:
    """In OpenAI's form, one for each context that the episode had."""
    about = {
        "reasoning_effort": episode.assignment.effort,
        "env": episode.assignment.problem.source.name,
        "reward": episode.trajectory.reward,
    }
    return [_conversation(segment) | about for segment in episode.trajectory.segments]


def _conversation(segment: Segment) -> dict[str, Any]:
    messages = [message_to_openai(message) for message in segment.messages]
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place not in segment.replies:
            message["weight"] = 0
    tools = [tool_to_openai(tool) for tool in segment.tools]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}
