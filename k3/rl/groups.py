"""The prompts that a policy answers, and where its advantages come from: rewards, or teachers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from k3.config.rl import DistillConfig, JudgeConfig, PolicyConfig
from k3.config.tasks import Effort
from k3.data.shards import shuffled
from k3.envs import Task
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.model.parallel.mesh import RankGroup
from k3.records.batch import Example
from k3.rl.advantages import against_teacher, group_advantages, group_examples
from k3.rl.budgets import Budgeted, budgeted_rewards, over_budget
from k3.rl.distillation import SoftTargets, Teacher
from k3.rl.episode import Assignment
from k3.rl.judges import Contest, Judge, tournaments
from k3.rl.loss import PolicyLoss
from k3.rl.partial import PromptSource, RolloutGroup
from k3.seeds import derive
from k3.train import Objective
from k3.train.batching import Examples


@dataclass(frozen=True)
class ScoredGroup:
    examples: list[Example]
    """They share an update, and follow each other, so that their prompt is trained once."""
    measured: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Values whose mean over the step is a metric."""


class PromptSampler(Protocol):
    @property
    def prompts(self) -> PromptSource: ...

    @property
    def policy(self) -> PolicyConfig: ...

    @property
    def rescores(self) -> bool:
        """Whether `grade` uses `moved`."""

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        """`moved` is the policy, if some of the tokens come from earlier weights."""

    def objective(self, examples: Examples) -> Objective:
        """For one update."""


@dataclass(frozen=True)
class Rewards:
    """RL: each response against the others in its group."""

    task: Task
    effort: Effort | None
    pool: Sequence[Budgeted] | None
    """Visited once an epoch. Without one, each group gets a newly generated problem."""
    budget: float | None
    problems: int
    samples: int
    seed: int
    judge: tuple[Judge, JudgeConfig] | None = None
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    rescores = False

    @property
    def prompts(self) -> PromptSource:
        return PromptSource(self._assignment, self.problems, self.samples, self.seed)

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        self._credit([group for group in groups if any(e.work for e in group.episodes)])
        return [self._score(group) for group in groups]

    def objective(self, examples: Examples) -> Objective:
        return PolicyLoss.over(examples, self.policy, self.task.config.max_tokens)

    def _score(self, group: RolloutGroup) -> ScoredGroup:
        kept = [episode.trajectory for episode in group.kept]
        rewards = [trajectory.reward for trajectory in kept]
        measured: dict[str, Sequence[float]] = {}
        if self.budget:
            base = self._drawn(group.number).base
            over = [bool(over_budget(trajectory.spent, base, self.budget)) for trajectory in kept]
            rewards, measured["over_budget"] = budgeted_rewards(rewards, over), over
        advantages = group_advantages(rewards, self.policy)
        measured |= {"reward": rewards, "groups_without_signal": [not any(advantages)]}
        # These two terms have a gradient even where no advantage has.
        trains = any(advantages) or self.policy.kl or self.policy.entropy
        return ScoredGroup(group_examples(kept, advantages) if trains else [], measured)

    def _drawn(self, number: int) -> Budgeted:
        if self.pool is None:
            return Budgeted(self.task.sample(1, Random(derive(self.seed, number)))[0])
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
        specialties: Sequence[tuple[Task, Effort | None]],
        teacher: Callable[[str, Effort | None], Teacher],
        config: DistillConfig,
        seed: int,
        ranks: RankGroup = RankGroup(),  # noqa: B008
    ) -> None:
        """`ranks` grade together, and ask for the same teachers in the same order."""
        self.teacher, self.config, self.policy = teacher, config, config.policy
        self.ranks = ranks
        self.rescores = not config.top_k
        self.max_tokens = max(task.config.max_tokens for task, _ in specialties)
        size = sum(config.problems_at(effort) for _, effort in specialties)

        @functools.lru_cache(maxsize=2)
        def block(index: int) -> list[Assignment]:
            rng = Random(derive(seed, index))
            return [
                Assignment(task, problem, effort)
                for task, effort in specialties
                for problem in task.sample(config.problems_at(effort), rng)
            ]

        self.prompts = PromptSource(
            lambda number: block(number // size)[number % size], size, 1, seed
        )

    def grade(self, groups: Sequence[RolloutGroup], moved: Engine | None) -> list[ScoredGroup]:
        by_teacher = defaultdict(list)
        for group in groups:
            for episode in group.kept:
                specialty = episode.assignment.task.domain, episode.assignment.effort
                by_teacher[specialty].append((group.number, episode.trajectory.examples()))
        scored = {}
        for specialty in dict.fromkeys(chain(*self.ranks.gather(list(by_teacher)))):
            own, teacher = by_teacher[specialty], self.teacher(*specialty)
            flat = [example for _, examples in own for example in examples]
            taught = iter(self._teach(flat, teacher, moved) if flat else ())
            self.ranks.wait()  # The others may still need this rank's shard of the teacher.
            del teacher
            for number, segments in own:
                examples = list(islice(taught, len(segments)))
                divergences = np.concatenate([_divergences(example) for example in examples])
                measured = {"episode_kl": [divergences.sum()], "teacher_kl": divergences.tolist()}
                scored[number] = ScoredGroup(examples, measured)
        return [scored.get(group.number) or ScoredGroup([]) for group in groups]

    def objective(self, examples: Examples) -> Objective:
        if self.config.top_k:
            return SoftTargets(temperature=self.policy.temperature)
        return PolicyLoss.over(examples, self.policy, self.max_tokens)

    def _teach(
        self, examples: list[Example], teacher: Teacher, moved: Engine | None
    ) -> list[Example]:
        temperature = self.policy.temperature
        if self.config.top_k:
            return teacher.label(examples, self.config.top_k, temperature)
        # A teacher only scores, which needs no serving engine.
        engine = BuiltinEngine(teacher.model, teacher.compute)
        return against_teacher(examples, engine, temperature, self.config.reward_clip, moved)


def _divergences(example: Example) -> NDArray[np.float64]:
    """log π_student − log π_teacher of each sampled token, whose mean is KL(student ‖ teacher)."""
    if example.teacher_log_probs is None:
        values = -np.asarray(example.advantages, float)
    else:
        values = np.asarray(example.log_probs, float) - example.teacher_log_probs[:, 0]
    return values[np.flatnonzero(np.asarray(example.weights))]
