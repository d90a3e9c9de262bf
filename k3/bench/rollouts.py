"""Partial rollouts against the synchronous loop, each training the same model on long tails.

Both keep as many episodes in flight, and make as many updates of the same size: the synchronous
loop shares each round between two, and the partial one updates when half have finished.
"""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from k3.bench.quiz import TASK, novice
from k3.bench.ratio import Ratio
from k3.chat import ChatFormat
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.parallel import ParallelConfig
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.infer import open_engine
from k3.model import K3
from k3.rl.budgets import Budgeted
from k3.rl.curricula import Rewards
from k3.rl.driver import OnPolicy
from k3.rl.hosts import Hosts, open_hosts
from k3.rl.rollout import Assignment, Player
from k3.train import Learner

SFT_STEPS, ROUNDS, PROBLEMS, SAMPLES, HELD_OUT = 200, 30, 16, 4, 600
OPTIMIZER = OptimizerConfig(lr=1e-3, momentum=0.5, final_lr=1, weight_decay=0)


@dataclass
class _Loop:
    driver: OnPolicy
    seconds: list[float] = field(default_factory=list)
    models: list[K3] = field(default_factory=list)
    tokens: float = 0.0

    def round(self) -> None:
        started = time.perf_counter()
        self.tokens += self.driver.step(len(self.seconds))["trained_tokens"]
        self.seconds.append(time.perf_counter() - started)
        self.models.append(copy.deepcopy(self.driver.learner.model))

    @property
    def speed(self) -> float:
        return self.tokens / sum(self.seconds)

    def after(self, seconds: float) -> K3:
        """At the end of the round that was under way by then."""
        ended = int(np.searchsorted(np.cumsum(self.seconds), seconds))
        return self.models[min(ended, len(self.models) - 1)]


def measure(compute: Compute) -> Iterator[Ratio]:
    compute = compute.model_copy(update={"parallel": ParallelConfig()})
    start, chat = novice(compute, SFT_STEPS)
    with (
        open_hosts(compute.sandbox, compute.ray) as first,
        open_hosts(compute.sandbox, compute.ray) as second,
    ):
        synchronous = _loop(start, chat, compute, first, updates=2, finish=1.0)
        partial = _loop(start, chat, compute, second, updates=1, finish=0.5)
        for _ in range(ROUNDS):
            for loop in (synchronous, partial, partial):
                loop.round()
    speeds = f"{partial.speed:.0f} and {synchronous.speed:.0f} tokens a second"
    yield Ratio("partial rollouts: trained tokens", partial.speed / synchronous.speed, 1.5, speeds)

    exam = [Assignment(TASK, problem, "max") for problem in TASK.distinct("test", HELD_OUT)]

    def rewards(model: K3) -> NDArray[np.float64]:
        return np.array([t.reward for t in Player(open_engine(model, compute), chat).play(exam, 0)])

    before, ours, theirs = map(rewards, (start, partial.models[-1], synchronous.models[-1]))
    seconds = sum(partial.seconds)
    sooner = rewards(synchronous.after(seconds)).mean()
    detail = f"{ours.mean():.3f} and {sooner:.3f} after {seconds:.0f} s, from {before.mean():.3f}"
    yield Ratio(
        "partial rollouts: reward in the same time", float(ours.mean() / sooner), 1.0, detail
    )
    error = (ours - theirs).std(ddof=1) / np.sqrt(HELD_OUT)
    yield Ratio(
        "partial rollouts: reward after as many updates",
        float(ours.mean() / theirs.mean()),
        round(float(1 - 2 * error / theirs.mean()), 3),
        f"{ours.mean():.3f} and {theirs.mean():.3f}; the target is two standard errors below 1",
    )


def _loop(
    start: K3, chat: ChatFormat, compute: Compute, hosts: Hosts, updates: int, finish: float
) -> _Loop:
    unlimited = TASK.config.max_tokens
    pool = [Budgeted(problem, unlimited) for problem in TASK.distinct("train", ROUNDS * PROBLEMS)]
    curriculum = Rewards(TASK, "max", pool, 1.0, PROBLEMS, SAMPLES, seed=0)
    learner = Learner(copy.deepcopy(start), OPTIMIZER, 2 * ROUNDS, compute)
    # These tools answer at once, and the synchronous loop should not wait for them.
    policy, rollouts = PolicyConfig(updates=updates), RolloutsConfig(finish=finish, tool_passes=0)
    return _Loop(OnPolicy(learner, chat, hosts, curriculum, policy, rollouts))
