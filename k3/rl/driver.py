"""One step of on-policy training: sample under the current weights, grade, update."""

import logging
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch

from k3.chat import Renderer
from k3.config.rl import RolloutsConfig
from k3.envs import InfrastructureError
from k3.envs.prompts import TrainerState
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.infer.site import open_engine
from k3.records.batch import Example
from k3.rl import partial
from k3.rl.advantages import log_probs_under
from k3.rl.asynchronous import AsyncRollouts
from k3.rl.diagnostics import GroupStats, Monitor, group_stats, means
from k3.rl.distillation import Replay
from k3.rl.episode import RolloutScheduler, score_rewards
from k3.rl.groups import PromptSampler, ScoredGroup
from k3.rl.hosts import Hosts
from k3.rl.loss import kl_estimate
from k3.rl.partial import RolloutGroup, Rollouts
from k3.rl.samplers import Samplers
from k3.train import Learner
from k3.train.batching import ExampleSummary, Scattered, summaries

LOST_STEPS = 3
"""Steps in a row with every episode masked, after which the stage stops."""
PROBES, PROBE_EVERY = 4, 5
"""Responses that measure the KL from the start, and the steps between two measurements."""
STATE = "on-policy.json"


@dataclass(frozen=True)
class _Report:
    """What all ranks are told of a group."""

    number: int
    summaries: Sequence[ExampleSummary]
    """Of the examples that it gives to train on."""
    stats: GroupStats
    read: list[int]
    """The length of each context that the engine read."""


class OnPolicy:
    """Each rank grades its share of the problems. An example goes only to those who train on it."""

    def __init__(
        self,
        learner: Learner,
        chat: Renderer,
        players: Hosts | Samplers,
        sampler: PromptSampler,
        config: RolloutsConfig,
        reference: Engine | None = None,
        replay: Replay | None = None,
    ) -> None:
        """With environments' hosts the ranks play the episodes themselves, and else samplers do.

        `reference` is the starting model, which `policy.kl` needs.
        """
        self.learner, self.sampler, self.policy = learner, sampler, sampler.policy
        self.reference, self.replay, self.monitor = reference, replay, Monitor()
        self.engine: Engine | None = None
        """On the trainer's devices, unless samplers have the site's engine."""
        self.rollouts: Rollouts | AsyncRollouts
        if isinstance(players, Samplers):
            self.rollouts = AsyncRollouts(players, learner.model, sampler.prompts, config)
        else:
            self.engine, world = (
                open_engine(learner.for_engine(), learner.compute),
                learner.mesh.world,
            )
            scheduler = RolloutScheduler(
                self.engine, chat, players, self.policy.temperature, config.tool_passes
            )
            self.rollouts = Rollouts(scheduler, sampler.prompts, config, world.rank, world.size)
        self._rescores = sampler.rescores and config.staleness != 0
        self.latest: list[RolloutGroup] = []
        """This rank's groups of the last step."""
        self._probes: list[Example] = []
        """Responses of the starting model, by which its KL is measured without a copy of it."""
        self._lost = 0

    def awake(self) -> Engine:
        """An engine on the trainer's devices, with the weights as they are. Let it sleep after."""
        if self.engine is None:
            return BuiltinEngine(self.learner.replica(), self.learner.compute)
        self.engine.load_weights(self.learner.for_engine())
        return self.engine

    def step(self, index: int) -> dict[str, float]:
        started, engine = time.perf_counter(), self.engine and self.awake()
        groups = self.latest = self.rollouts.collect(index)
        if engine:
            engine.sleep()
        sampled = time.perf_counter()
        scored, drift = self._grade(groups, index)
        if not isinstance(engine, BuiltinEngine):
            self.learner.drop_replica()
        examples = {group.number: self._with_reference(s.examples) for group, s in scored}
        own = [
            _Report(
                group.number,
                summaries(examples[group.number]),
                group_stats(group, index, s.measured),
                [len(segment.tokens) for e in group.episodes for segment in e.trajectory.segments],
            )
            for group, s in scored
        ]

        world = self.learner.mesh.world
        shares, paused = zip(*world.gather((own, self.rollouts.unfinished)), strict=True)
        reports = sorted(chain(*shares), key=lambda report: report.number)
        self.learner.meter.count([length for report in reports for length in report.read])
        stats, useful = [r.stats for r in reports], [r for r in reports if r.summaries]
        trained = float(sum(summary.weight for report in useful for summary in report.summaries))
        metrics = means(stats) | drift
        metrics |= {"paused": sum(paused), "trained_tokens": trained}
        self._require_episodes(stats, metrics["masked"])
        self.monitor.add_step(metrics, stats)
        if not self._probes:
            # Until a step has something to train on, the weights are the starting model's.
            firsts = {
                r.number: examples[r.number][0] for r in useful[:PROBES] if r.number in examples
            }
            self._probes = [probe for _, probe in sorted(ChainMap(*world.gather(firsts)).items())]

        ready = time.perf_counter()
        metrics |= self._update(useful, examples)
        metrics["sampling_seconds"], metrics["grading_seconds"] = sampled - started, ready - sampled
        return metrics | {"training_seconds": time.perf_counter() - ready}

    def warnings(self, final: bool) -> Iterator[tuple[str, str]]:
        return self.monitor.warnings(final)

    def close(self) -> None:
        if self.engine:
            self.engine.close()

    def _grade(
        self, groups: Sequence[RolloutGroup], index: int
    ) -> tuple[list[tuple[RolloutGroup, ScoredGroup]], dict[str, float]]:
        """Every few steps it also measures the drift, since both may score with the policy."""
        state = TrainerState(index, self.learner.steps // self.policy.updates)
        score_rewards((episode for group in groups for episode in group.episodes), state)
        probing = index % PROBE_EVERY == 1 or index in (0, state.max_steps - 1)
        policy = self.engine if isinstance(self.engine, BuiltinEngine) else None
        if policy is None and (probing or self._rescores):
            policy = BuiltinEngine(self.learner.replica(), self.learner.compute)
        drift = {"kl_from_start": self._drift(policy)} if probing and policy else {}
        moved = policy if any(group.first_step < index for group in groups) else None
        return list(zip(groups, self.sampler.grade(groups, moved), strict=True)), drift

    def _update(
        self, groups: Sequence[_Report], own: Mapping[int, Sequence[Example]]
    ) -> dict[str, float]:
        """The metrics are the last update's, but the gap is the first's."""
        metrics: dict[str, float] = {}
        gaps, updates = [], self.policy.updates
        for update in range(updates):
            examples = Scattered.of(
                pair
                for group in groups[update::updates]
                for pair in zip_longest(group.summaries, own.get(group.number, ()))
            )
            learned = self.learner.step(
                self.sampler.objective(examples),
                examples,
                share_prefixes=True,
                auxiliary=self.replay.term(self.learner.done) if self.replay else None,
            )
            gaps += [learned.pop("log_prob_gap")] if "log_prob_gap" in learned else []
            metrics |= learned
        return metrics | ({"log_prob_gap": gaps[0], "last_log_prob_gap": gaps[-1]} if gaps else {})

    def _with_reference(self, examples: list[Example]) -> list[Example]:
        if self.reference is None:
            return examples
        scores = log_probs_under(self.reference, examples, self.policy.temperature)
        return [replace(e, reference_log_probs=s) for e, s in zip(examples, scores, strict=True)]

    def _drift(self, policy: Engine) -> float:
        """KL(starting model ‖ policy), in nats a token."""
        if not self._probes:
            return 0.0
        now = np.concatenate(log_probs_under(policy, self._probes, self.policy.temperature))
        start = np.concatenate([np.asarray(probe.log_probs) for probe in self._probes])
        used = np.flatnonzero(np.concatenate([np.asarray(probe.weights) for probe in self._probes]))
        # These few responses were trained on, and one rare token's gain would swamp the rest.
        before, after = torch.from_numpy(start[used]), torch.from_numpy(now[used])
        return float(kl_estimate(before, after.minimum(before + 1)).mean())

    def _require_episodes(self, stats: Sequence[GroupStats], masked: float) -> None:
        failure = next(filter(None, (own.failure for own in stats)), None)
        self._lost = self._lost + 1 if masked == 1 else 0
        if self._lost == LOST_STEPS:
            raise InfrastructureError(f"every episode of {LOST_STEPS} steps failed: {failure}")
        if failure and self.learner.mesh.world.rank == 0:
            logging.getLogger(__name__).warning(
                "masked %.0f%% of a step's episodes: %s", 100 * masked, failure
            )

    def save(self, folder: Path) -> None:
        self.rollouts.save(folder)
        if self.learner.mesh.world.rank == 0:
            probes = [(list(p.tokens), p.weights, p.pictures, p.log_probs) for p in self._probes]
            partial.write(folder / STATE, {"probes": probes, "monitor": vars(self.monitor)})

    def restore(self, folder: Path) -> None:
        self.rollouts.restore(folder)
        state = partial.read(folder / STATE)
        self._probes = [
            Example(tokens, weights, images, log_probs=log_probs)
            for tokens, weights, images, log_probs in state["probes"]
        ]
        self.monitor = Monitor(**state["monitor"])
