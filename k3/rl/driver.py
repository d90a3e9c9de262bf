"""The on-policy round: sample under the current weights, judge, update."""

from collections.abc import Callable, Sequence
from statistics import fmean

from k3.chat import ChatFormat
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig
from k3.infer import BuiltinEngine
from k3.model import K3
from k3.records.batch import Example
from k3.records.trajectory import Trajectory
from k3.rl.policy import PolicyLoss
from k3.rl.rollout import Assignment, Player
from k3.train import Learner

Groups = list[list[Example]]
Judge = Callable[[list[Trajectory]], tuple[Groups, dict[str, float]]]
"""Gives trajectories their advantages, in groups that must share an update; and metrics."""


class OnPolicy:
    def __init__(
        self,
        model: K3,
        chat: ChatFormat,
        policy: PolicyConfig,
        optimizer: OptimizerConfig,
        rounds: int,
        compute: Compute,
    ) -> None:
        self.policy = policy
        self.learner = Learner(model, optimizer, rounds * policy.updates, compute)
        self.player = Player(BuiltinEngine(model, compute), chat)

    def step(self, assignments: Sequence[Assignment], judge: Judge, seed: int) -> dict[str, float]:
        """The learner's metrics are those of the last update that had anything to learn."""
        self.player.engine.load_weights(self.learner.model.state_dict())
        trajectories = self.player.play(assignments, seed, self.policy.temperature)
        groups, judged = judge(trajectories)
        metrics = {
            "success": fmean(t.reward for t in trajectories),
            "tokens": fmean(t.spent for t in trajectories),
            **judged,
        }
        useful, updates = [group for group in groups if group], self.policy.updates
        for update in range(updates):
            examples = [example for group in useful[update::updates] for example in group]
            metrics |= self.learner.step(PolicyLoss(self.policy), examples)
        return metrics
