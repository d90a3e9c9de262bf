"""Partial rollouts against the synchronous loop, each training the same model on long tails.

Both keep as many episodes in flight on Ray actors, and update on about half as many: the
synchronous loop shares each round between two updates, and the partial one waits for half.
They take turns until each has trained on as many tokens.
"""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from k3.bench.novice import novice
from k3.bench.quiz import TASK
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

SFT_STEPS, ROUNDS, PROBLEMS, SAMPLES, POOL, HELD_OUT = 140, 8, 16, 4, 1024, 400
OPTIMIZER = OptimizerConfig(lr=5e-4, momentum=0.5, final_lr=1, weight_decay=0)


@dataclass
class _Loop:
    driver: OnPolicy
    rounds: int = 0
    seconds: float = 0.0
    tokens: float = 0.0

    def round(self) -> None:
        started = time.perf_counter()
        self.tokens += self.driver.step(self.rounds)["trained_tokens"]
        self.seconds += time.perf_counter() - started
        self.rounds += 1

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def measure(compute: Compute) -> Iterator[Ratio]:
    compute = compute.model_copy(update={"parallel": ParallelConfig()})
    ray = compute.ray.model_copy(update={"rollout_workers": compute.ray.rollout_workers or 1})
    start, chat = novice(compute, SFT_STEPS)
    with open_hosts(compute.sandbox, ray) as first, open_hosts(compute.sandbox, ray) as second:
        synchronous = _loop(start, chat, compute, first, updates=2, finish=1.0)
        partial = _loop(start, chat, compute, second, updates=1, finish=0.5)
        for _ in range(ROUNDS):
            synchronous.round()
            while partial.tokens < synchronous.tokens:
                partial.round()
    speeds = f"{partial.speed:.0f} and {synchronous.speed:.0f} tokens a second"
    yield Ratio("partial rollouts: trained tokens", partial.speed / synchronous.speed, 1.5, speeds)

    exam = [Assignment(TASK, problem, "max") for problem in TASK.distinct("test", HELD_OUT)]

    def rewards(model: K3) -> NDArray[np.float64]:
        return np.array([t.reward for t in Player(open_engine(model, compute), chat).play(exam, 0)])

    learners = partial.driver.learner, synchronous.driver.learner
    before, ours, theirs = map(rewards, (start, *(learner.model for learner in learners)))
    error = (ours - theirs).std(ddof=1) / np.sqrt(HELD_OUT)
    detail = (
        f"from {before.mean():.3f} to {ours.mean():.3f} and {theirs.mean():.3f}, with a standard "
        f"error of {error:.3f} for their difference, after {partial.tokens:.0f} and "
        f"{synchronous.tokens:.0f} tokens in {learners[0].done} and {learners[1].done} updates"
    )
    yield Ratio("partial rollouts: held-out reward", float(ours.mean() / theirs.mean()), 1, detail)


def _loop(
    start: K3, chat: ChatFormat, compute: Compute, hosts: Hosts, updates: int, finish: float
) -> _Loop:
    unlimited = TASK.config.max_tokens
    pool = [Budgeted(problem, unlimited) for problem in TASK.distinct("train", POOL)]
    curriculum = Rewards(TASK, "max", pool, 1.0, PROBLEMS, SAMPLES, seed=0)
    learner = Learner(copy.deepcopy(start), OPTIMIZER, 2 * ROUNDS, compute)
    # These tools answer at once, and the synchronous loop should not wait for them.
    policy, rollouts = PolicyConfig(updates=updates), RolloutsConfig(finish=finish, tool_passes=0)
    return _Loop(OnPolicy(learner, chat, hosts, curriculum, policy, rollouts))
