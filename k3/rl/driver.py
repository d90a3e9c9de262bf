"""The on-policy round: sample under the current weights, grade, update."""

import logging
import time
from collections.abc import Sequence

from k3.chat import Renderer
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.envs import InfrastructureError
from k3.infer.builtin import BuiltinEngine
from k3.infer.site import open_engine
from k3.rl.diagnostics import GroupStats, means, tally
from k3.rl.episode import RolloutScheduler
from k3.rl.groups import PromptSampler
from k3.rl.hosts import Hosts
from k3.rl.loss import PolicyLoss
from k3.rl.partial import RolloutGroup, Rollouts
from k3.train import Learner

LOST_ROUNDS = 3
"""Rounds in a row with every episode masked, after which the stage stops."""


class OnPolicy:
    """Each rank samples its share of the problems, and all learn from all of them."""

    def __init__(
        self,
        learner: Learner,
        chat: Renderer,
        hosts: Hosts,
        curriculum: PromptSampler,
        policy: PolicyConfig,
        config: RolloutsConfig,
    ) -> None:
        self.learner, self.curriculum, self.policy = learner, curriculum, policy
        self.engine = open_engine(learner.replica(), learner.compute)
        scheduler = RolloutScheduler(
            self.engine, chat, hosts, policy.temperature, config.tool_passes
        )
        world = learner.mesh.world
        self.rollouts = Rollouts(scheduler, curriculum.workload, config, world.rank, world.size)
        self.latest: list[RolloutGroup] = []
        """This rank's groups of the last round."""
        self._lost = 0

    def step(self, index: int) -> dict[str, float]:
        """The learner's metrics are the last update's, but the gap is the first's."""
        started, model = time.perf_counter(), self.learner.replica()
        self.engine.load_weights(model.state_dict())
        groups = self.latest = self.rollouts.collect(index)
        self.engine.sleep()
        sampled = time.perf_counter()
        stale = any(group.first_round < index for group in groups)
        moved = BuiltinEngine(model, self.learner.compute) if stale else None
        lessons = self.curriculum.grade(groups, moved)

        own = [
            (group.number, lesson.examples, tally(group, index, lesson.measured))
            for group, lesson in zip(groups, lessons, strict=True)
        ]
        world = self.learner.mesh.world
        shares, paused = zip(*world.gather((own, self.rollouts.unfinished)), strict=True)
        read = [len(s.tokens) for g in groups for e in g.episodes for s in e.trajectory.segments]
        self.learner.meter.count([length for part in world.gather(read) for length in part])
        graded = sorted((entry for share in shares for entry in share), key=lambda entry: entry[0])
        tallies = [entry[2] for entry in graded]
        useful = [examples for _, examples, _ in graded if examples]
        trained = (e.weights.sum() for examples in useful for e in examples)
        metrics = means(tallies) | {"paused": sum(paused), "trained_tokens": float(sum(trained))}
        self._watch(tallies, metrics["masked"])

        gaps, updates, ready = [], self.policy.updates, time.perf_counter()
        for update in range(updates):
            examples = [example for group in useful[update::updates] for example in group]
            learned = self.learner.step(PolicyLoss(self.policy), examples)
            gaps += [learned.pop("log_prob_gap")] if "log_prob_gap" in learned else []
            metrics |= learned
        metrics["sampling_seconds"], metrics["grading_seconds"] = sampled - started, ready - sampled
        metrics["training_seconds"] = time.perf_counter() - ready
        return metrics | ({"log_prob_gap": gaps[0], "last_log_prob_gap": gaps[-1]} if gaps else {})

    def _watch(self, tallies: Sequence[GroupStats], masked: float) -> None:
        failure = next(filter(None, (own.failure for own in tallies)), None)
        self._lost = self._lost + 1 if masked == 1 else 0
        if self._lost == LOST_ROUNDS:
            raise InfrastructureError(f"every episode of {LOST_ROUNDS} rounds failed: {failure}")
        if failure and self.learner.mesh.world.rank == 0:
            logging.getLogger(__name__).warning(
                "masked %.0f%% of a round's episodes: %s", 100 * masked, failure
            )
