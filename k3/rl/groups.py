"""What a policy practises on, and where its advantages come from: rewards, or teachers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Protocol

from k3.config.rl import DistillConfig, JudgeConfig
from k3.config.tasks import Domain, Effort
from k3.data.shards import shuffled
from k3.envs import Task
from k3.infer.engine import Engine
from k3.records.batch import Example
from k3.rl.advantages import OVER_BUDGET, against_group, against_teacher, budgeted_reward
from k3.rl.budgets import Budgeted
from k3.rl.episode import Assignment
from k3.rl.judges import Contest, Judge, tournaments
from k3.rl.partial import PromptSource, RolloutGroup
from k3.seeds import derive


@dataclass(frozen=True)
class ScoredGroup:
    """What a group teaches. Its examples share an update."""

    examples: list[Example]
    measured: dict[str, list[float]] = field(default_factory=dict)
    """Values whose mean over the round is a metric."""


class PromptSampler(Protocol):
    @property
    def workload(self) -> PromptSource: ...

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        """`moved` is the policy, if some of the tokens come from earlier weights."""


@dataclass(frozen=True)
class Rewards:
    """RL: each response against the others to its problem."""

    task: Task
    effort: Effort
    pool: Sequence[Budgeted]
    budget: float
    problems: int
    samples: int
    seed: int
    judge: tuple[Judge, JudgeConfig] | None = None

    @property
    def workload(self) -> PromptSource:
        return PromptSource(self._assignment, self.problems, self.samples, self.seed)

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        self._credit([group for group in groups if any(e.work for e in group.episodes)])
        lessons = []
        for group in groups:
            kept = [episode.trajectory for episode in group.kept]
            limit = self.budget * self._drawn(group.number).base
            rewards = [budgeted_reward(trajectory, limit) for trajectory in kept]
            examples = against_group(kept, rewards)
            measured: dict[str, list[float]] = {
                "reward": rewards,
                "over_budget": [reward == OVER_BUDGET for reward in rewards],
                "groups_without_signal": [not examples],
            }
            lessons.append(ScoredGroup(examples, measured))
        return lessons

    def _drawn(self, number: int) -> Budgeted:
        return self.pool[shuffled(len(self.pool), number, 1, self.seed)[0]]

    def _assignment(self, number: int) -> Assignment:
        return Assignment(self.task, self._drawn(number).problem, self.effort)

    def _credit(self, groups: Sequence[RolloutGroup]) -> None:
        entrants = [group.kept for group in groups]
        if self.judge is None:
            for episode in (episode for own in entrants for episode in own):
                episode.credit_unjudged()
            return
        judge, config = self.judge
        contests = []
        for group, own in zip(groups, entrants, strict=True):
            usual = self._drawn(group.number).length
            longest = config.length * usual if config.length and usual else None
            contests.append(Contest([episode.work for episode in own], longest))
        shares = tournaments(judge, contests, config.opponents)
        for own, won in zip(entrants, shares, strict=True):
            for episode, share in zip(own, won, strict=True):
                if episode.work:
                    episode.credit(share)


class Teachers:
    """MOPD: each token against the specialist for its domain and effort."""

    def __init__(
        self,
        tasks: Sequence[Task],
        teacher: Callable[[Domain, Effort], Engine],
        config: DistillConfig,
        seed: int,
    ) -> None:
        self.teacher, self.config = teacher, config
        size = len(tasks) * sum(config.problems.values())

        @functools.lru_cache(maxsize=2)
        def block(index: int) -> list[Assignment]:
            rng = Random(derive(seed, index))
            return [
                Assignment(task, problem, effort)
                for task in tasks
                for effort, count in sorted(config.problems.items())
                for problem in task.sample(count, rng)
            ]

        self.workload = PromptSource(
            lambda number: block(number // size)[number % size], size, 1, seed
        )

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        pupils = defaultdict(list)
        for group in groups:
            for episode in group.kept:
                taught = episode.assignment.task.domain, episode.assignment.effort
                pupils[taught].append((group.number, episode.trajectory.examples()))
        lessons = {}
        temperature, clip = self.config.policy.temperature, self.config.reward_clip
        for taught, own in pupils.items():
            flat = [example for _, examples in own for example in examples]
            scored = iter(against_teacher(flat, self.teacher(*taught), temperature, clip, moved))
            for number, segments in own:
                examples = list(islice(scored, len(segments)))
                gained = sum(
                    float(e.advantages.sum()) for e in examples if e.advantages is not None
                )
                lessons[number] = ScoredGroup(examples, {"episode_kl": [-gained]})
        return [lessons.get(group.number) or ScoredGroup([]) for group in groups]
