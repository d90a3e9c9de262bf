"""Plays episodes to their end under one model, to measure it or for rejection sampling."""

from collections import ChainMap
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from k3.chat import Renderer, message_to_openai, tool_to_openai
from k3.config.rl import RolloutsConfig
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import Effort
from k3.envs import InfrastructureError, Problem, Task
from k3.infer.engine import Engine
from k3.infer.results import ResultCache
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
    cache: ResultCache = field(default_factory=ResultCache)
    """Where `summaries` keeps what is finished."""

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
            require_sound(assignment, _failure(trajectory))
        return trajectories

    def episodes(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Episode]:
        """An episode that fails is played again, and stays masked if it keeps failing."""
        own = self.ranks.share(len(assignments))
        played = ChainMap(*self._played(assignments, own, seed, temperature))
        return [played[place] for place in own]

    def summaries(
        self,
        assignments: Sequence[Assignment],
        seed: int,
        temperature: float,
        summary: Callable[[Episode], Any],
    ) -> list[tuple[str | None, Any]]:
        """For all ranks' `episodes`: why each kept failing, if it did, and its summary in JSON.

        One that the cache has is not played again. A failure may pass, so it is never kept there.
        """

        def work(places: Sequence[int]) -> Generator[dict[int, Any], None, None]:
            with closing(self._played(assignments, places, seed, temperature)) as played:
                for ended in played:
                    yield {i: (_failure(e.trajectory), summary(e)) for i, e in ended.items()}

        how = summary.__name__, seed, temperature, bool(self.judge)
        items = [(how, a.task.domain, a.task.config, a.problem, a.effort) for a in assignments]
        return self.cache.map(self.ranks, items, work, lambda result: not result[0])

    def _played(
        self,
        assignments: Sequence[Assignment],
        places: Sequence[int],
        seed: int,
        temperature: float,
    ) -> Generator[dict[int, Episode], None, None]:
        """Scored episodes by their places: all at the end, and before whenever the cache is due."""
        for retries in reversed(range(ATTEMPTS)):
            if not places:
                return
            # A retry has the same seed, so that a failure does not change what is sampled.
            place_of = {Episode(assignments[place], derive(seed, place)): place for place in places}
            groups = [list(own) for _, own in groupby(place_of, lambda e: id(e.assignment.problem))]
            failed: list[int] = []
            with closing(self._ended(groups, temperature)) as batches:
                for ended in batches:
                    self._score(sorted(ended, key=place_of.__getitem__))
                    again = {e for e in ended if retries and _failure(e.trajectory)}
                    failed += (place_of[episode] for episode in again)
                    yield {place_of[episode]: episode for episode in ended if episode not in again}
            places = sorted(failed)

    def _ended(
        self, groups: list[list[Episode]], temperature: float
    ) -> Generator[list[Episode], None, None]:
        ended: list[Episode] = []
        with open_hosts(self.sandbox) as hosts:
            passes = RolloutsConfig().tool_passes
            scheduler = RolloutScheduler(self.engine, self.chat, hosts, temperature, passes)
            for episode in scheduler.play(groups):
                ended.append(episode)
                if self.cache.due():
                    yield ended
                    ended = []
        if ended:
            yield ended

    def _score(self, episodes: list[Episode]) -> None:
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


def _failure(trajectory: Trajectory) -> str | None:
    return None if trajectory.abstained else trajectory.failure


def require_sound(assignment: Assignment, failure: str | None) -> None:
    if failure:
        raise InfrastructureError(
            f"an episode of {assignment.problem.source.name} failed {ATTEMPTS} times: {failure}"
        )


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
