"""Asynchronous rollouts: samplers play the groups, and go on while the trainer trains.

A rank keeps each group that it has drawn until a step takes it. So a sampler holds nothing that
cannot be played again, on the same seeds and from the last checkpoint's snapshot if there is one.
"""

import math
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import NamedTuple

from k3.config.rl import RolloutsConfig
from k3.model import CausalLM
from k3.rl.partial import PromptShare, PromptSource, RolloutGroup
from k3.rl.samplers import Samplers


class _Playing(NamedTuple):
    sampler: int
    complete: Future[RolloutGroup]


class AsyncRollouts:
    """One rank's share of the prompts. All ranks call `collect` together."""

    def __init__(
        self, samplers: Samplers, model: CausalLM, prompts: PromptSource, config: RolloutsConfig
    ) -> None:
        """`model` is the trainer's, whose weights each step sends."""
        self.samplers, self.model, self.world = samplers, model, model.mesh.world
        self.groups: dict[int, RolloutGroup] = {}
        """Drawn and not yet trained on, the oldest first, each as it was last heard of."""
        self._playing: dict[int, _Playing] = {}
        self._share = PromptShare(prompts, self.world.rank, self.world.size)
        self._staleness = config.staleness
        self._batch = math.ceil(config.finish * self._share.problems)

    @property
    def unfinished(self) -> int:
        return sum(group.unfinished for group in self.groups.values())

    def collect(self, index: int) -> list[RolloutGroup]:
        """The groups of step `index`: the oldest complete ones, and all that are due."""
        self.samplers.publish(self.model, index)
        while not all(self.world.gather(self._await_step(index))):
            self.samplers.publish(self.model, index)
        complete = [group for group in self.groups.values() if not group.unfinished]
        due = sum(group.is_due(index, self._staleness) for group in complete)
        taken = [self.groups.pop(group.number) for group in complete[: max(self._batch, due)]]
        # Work for the time of the update. More would only wait for the trainer, and grow stale.
        ahead = min(self._share.problems + self._batch, self._trainable(0))
        self._draw(ahead - len(self.groups), index)
        return sorted(taken, key=lambda group: group.number)

    def _trainable(self, further_steps: int) -> float:
        """The groups that later steps can take before those that start now are due."""
        if self._staleness is None:
            return math.inf
        return (self._staleness + further_steps) * self._batch

    def _await_step(self, index: int) -> bool:
        """False if no sampler is left."""
        problems = self._share.problems
        while True:
            self._receive()
            unfinished = [group for group in self.groups.values() if group.unfinished]
            enough = len(self.groups) - len(unfinished) >= self._batch
            if enough and not any(group.is_due(index, self._staleness) for group in unfinished):
                return True
            room = max(problems, self._trainable(1)) - len(self.groups)
            self._draw(min(problems - len(unfinished), room), index)
            if not self.samplers.serving:
                return False
            wait([own.complete for own in self._playing.values()], return_when=FIRST_COMPLETED)

    def _draw(self, count: float, index: int) -> None:
        """Also hands on the groups that have no sampler: a dead one's, or a checkpoint's."""
        for _ in range(int(count)):
            group = self._share.draw(index)
            self.groups[group.number] = group
        loads = Counter(own.sampler for own in self._playing.values())
        serving = self.samplers.serving
        for number, group in self.groups.items():
            if serving and group.unfinished and number not in self._playing:
                # Among equals the choice goes round, or all ranks would start with the same one.
                turn = number % len(serving)
                sampler = min(serving[turn:] + serving[:turn], key=loads.__getitem__)
                self._playing[number] = _Playing(sampler, self.samplers.play(sampler, group))
                loads[sampler] += 1

    def _receive(self) -> None:
        for number, (sampler, complete) in list(self._playing.items()):
            if complete.done():
                del self._playing[number]
                if self.samplers.answered(sampler, complete):
                    self.groups[number] = complete.result()

    def save(self, folder: Path) -> None:
        """Groups in flight are saved as they stand, with their environments, and play on."""
        asked = {
            sampler: self.samplers.snapshot(
                sampler, [number for number, own in self._playing.items() if own.sampler == sampler]
            )
            for sampler in self.samplers.serving
        }
        for sampler, snapshot in asked.items():
            if self.samplers.answered(sampler, snapshot):
                self.groups |= {group.number: group for group in snapshot.result()}
        self._receive()
        self._share.save(folder, self.groups.values())

    def restore(self, folder: Path) -> None:
        groups = sorted(self._share.restore(folder), key=lambda g: (g.first_step, g.number))
        self.groups = {group.number: group for group in groups}
