"""The on-policy step: sample under the current weights, judge, update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from k3.config.recipe import PolicyConfig
from k3.records.batch import Example
from k3.records.trajectory import Trajectory
from k3.rl.policy import PolicyLoss
from k3.rl.rollout import Assignment, Player
from k3.train import Learner

Judge = Callable[[list[Trajectory]], tuple[list[Example], dict[str, float]]]
"""Turns a step's trajectories into examples with advantages, and metrics."""


@dataclass(frozen=True)
class OnPolicy:
    learner: Learner
    player: Player
    config: PolicyConfig

    def step(self, assignments: Sequence[Assignment], judge: Judge, seed: int) -> dict[str, float]:
        self.player.engine.load_weights(self.learner.model.state_dict())
        trajectories = self.player.play(assignments, seed, self.config.temperature)
        examples, metrics = judge(trajectories)
        return {
            "success": fmean(t.reward for t in trajectories),
            "tokens": fmean(t.spent for t in trajectories),
            **metrics,
            **self.learner.step(PolicyLoss(self.config), examples),
        }
