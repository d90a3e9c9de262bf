"""What the SFT model needs for each problem: its base budget b₀, and its output's length ℓ₀."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from k3.config.rl import BudgetsConfig
from k3.config.tasks import Domain, Effort, TasksConfig
from k3.envs import InfrastructureError, Problem, Task
from k3.errors import UserError
from k3.rl.episode import Episode
from k3.rl.rollout import Assignment, Player

FILE = "budgets.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Budgeted:
    problem: Problem
    base: float = math.inf
    length: float | None = None
    """Characters of what a judge would read, if any sample ended with that."""


def over_budget(spent: ArrayLike, base: ArrayLike, multiple: float) -> NDArray[np.bool_]:
    """The one rule, for training and for evaluation."""
    return np.asarray(np.greater(spent, np.multiply(multiple, base)))


def budgeted_rewards(rewards: Sequence[float], over: Sequence[bool]) -> list[float]:
    """A response over budget gets −1, or 1 less than its group's lowest reward if that is < 0."""
    penalty = min([0.0, *rewards]) - 1
    return [penalty if late else reward for reward, late in zip(rewards, over, strict=True)]


class _Cost(NamedTuple):
    """What is kept of an episode."""

    failure: str | None
    parsed: bool
    spent: int
    length: int | None


def _cost(episode: Episode) -> _Cost:
    played, length = episode.trajectory, len(episode.work.text) if episode.work else None
    return _Cost(played.failure, all(played.parsed), played.spent, length)


def measure_budgets(
    player: Player,
    task: Task,
    problems: Sequence[Problem],
    config: BudgetsConfig,
    seed: int,
    effort: Effort | None = "max",
) -> list[Budgeted]:
    """A malformed sample says little of what a problem needs, so it counts only if all are.

    A problem whose samples are all masked takes the median of its domain.
    """
    k = config.samples
    assignments = [Assignment(task, p, effort) for p in problems for _ in range(k)]
    played = [_Cost(*row) for _, row in player.summaries(assignments, seed, 1.0, _cost)]

    def quantile(values: Sequence[int]) -> float | None:
        return max(1.0, float(np.quantile(values, config.quantile))) if values else None

    bases, lengths = [], []
    for first in range(0, len(played), k):
        group = [cost for cost in played[first : first + k] if not cost.failure]
        parsed = [cost for cost in group if cost.parsed] or group
        bases.append(quantile([cost.spent for cost in parsed]))
        lengths.append(quantile([cost.length for cost in group if cost.length is not None]))
    known = [base for base in bases if base]
    if failure := next(filter(None, (cost.failure for cost in played)), None):
        if not known:
            raise InfrastructureError(f"every episode of {task.domain} failed: {failure}")
        logging.getLogger(__name__).warning("some budgets rest on fewer samples: %s", failure)
    return [
        Budgeted(problem, base or float(np.median(known)), length)
        for problem, base, length in zip(problems, bases, lengths, strict=True)
    ]


def write_budgets(
    folder: Path, pools: Mapping[Domain, Sequence[Budgeted]], tasks: TasksConfig
) -> None:
    """An environment is stored as its place in the recipe, since its files may move."""
    rows = {
        domain: [
            {
                "env": Task(domain, tasks[domain]).place_of(b.problem),
                "problem": b.problem.content,
                "base": b.base,
                "length": b.length,
            }
            for b in pool
        ]
        for domain, pool in pools.items()
    }
    (folder / FILE).write_text(json.dumps({"version": FORMAT_VERSION, "domains": rows}))


def read_budgets(folder: Path, task: Task) -> list[Budgeted]:
    document = json.loads((folder / FILE).read_text())
    if (version := document.get("version")) != FORMAT_VERSION:
        raise UserError(f"{folder / FILE}: version: this k3 reads {FORMAT_VERSION}, got {version}")
    return [
        Budgeted(task.problem(row["env"], row["problem"]), row["base"], row["length"])
        for row in document["domains"][task.domain]
    ]
