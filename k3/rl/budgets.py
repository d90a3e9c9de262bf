"""Each problem's base budget b₀, measured on the SFT model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from k3.config.rl import BudgetsConfig
from k3.config.tasks import Domain, EnvConfig
from k3.envs import Problem, Task
from k3.rl.rollout import Assignment, Player

FILE = "budgets.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Budgeted:
    problem: Problem
    base: float


def measure_budgets(
    player: Player, task: Task, problems: Sequence[Problem], config: BudgetsConfig, seed: int
) -> list[Budgeted]:
    """A malformed sample says little of what a problem needs, so it counts only if all are."""
    k = config.samples
    played = player.play([Assignment(task, p, "max") for p in problems for _ in range(k)], seed)
    budgeted = []
    for index, problem in enumerate(problems):
        group = played[index * k : (index + 1) * k]
        lengths = [t.spent for t in group if all(t.parsed)] or [t.spent for t in group]
        budgeted.append(Budgeted(problem, max(1.0, float(np.quantile(lengths, config.quantile)))))
    return budgeted


def write_budgets(folder: Path, pools: Mapping[Domain, Sequence[Budgeted]]) -> None:
    rows = {
        domain: [
            {"env": b.problem.source.model_dump(), "problem": b.problem.content, "base": b.base}
            for b in pool
        ]
        for domain, pool in pools.items()
    }
    (folder / FILE).write_text(json.dumps({"version": FORMAT_VERSION, "domains": rows}))


def read_budgets(folder: Path, domain: Domain) -> list[Budgeted]:
    rows = json.loads((folder / FILE).read_text())["domains"][domain]
    return [Budgeted(Problem(EnvConfig(**r["env"]), r["problem"]), r["base"]) for r in rows]
