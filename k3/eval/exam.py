"""The held-out problems that every model of a run answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from k3 import checkpoint
from k3.chat import ChatFormat
from k3.config.compute import Compute
from k3.config.tasks import Effort
from k3.envs import Problem, Task
from k3.infer import BuiltinEngine
from k3.model import K3
from k3.model.device import prepare
from k3.records.trajectory import Trajectory
from k3.rl.rollout import Assignment, Player
from k3.seeds import derive


@dataclass(frozen=True)
class Examinee:
    model: K3
    chat: ChatFormat
    compute: Compute

    @classmethod
    def load(cls, folder: Path, compute: Compute) -> "Examinee":
        return cls(
            checkpoint.load_frozen(folder, prepare(compute)), ChatFormat.load(folder), compute
        )

    def player(self, draft_tokens: int = 0) -> Player:
        return Player(BuiltinEngine(self.model, self.compute, draft_tokens), self.chat)


@dataclass(frozen=True)
class Answers:
    """One episode for each problem."""

    trajectories: list[Trajectory]

    @property
    def success(self) -> NDArray[np.float64]:
        return np.array([t.reward == 1 for t in self.trajectories], float)

    @property
    def spent(self) -> NDArray[np.float64]:
        return np.array([t.spent for t in self.trajectories], float)

    @property
    def parsed(self) -> list[bool]:
        return [parsed for t in self.trajectories for parsed in t.parsed]


@dataclass(frozen=True)
class Exam:
    task: Task
    problems: Sequence[Problem]

    def sit(self, player: Player, effort: Effort = "max", temperature: float = 1.0) -> Answers:
        assignments = [Assignment(self.task, problem, effort) for problem in self.problems]
        seed = derive("exam", self.task.domain, effort)
        return Answers(player.play(assignments, seed, temperature))
