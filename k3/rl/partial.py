"""Partial rollouts: steps that need not wait for their longest episodes, which can be saved."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from k3.config.rl import RolloutsConfig
from k3.envs import InfrastructureError, Work
from k3.errors import UserError
from k3.records.batch import Segment, Trajectory
from k3.records.message import Image, Message, Tool, ToolCall
from k3.rl.episode import Assignment, Episode, RolloutScheduler
from k3.rl.hosts import EnvHost
from k3.seeds import derive

FORMAT_VERSION = 1

# Reading builds these and nothing else, so a checkpoint cannot run code.
_RECORDS: dict[str, Any] = {
    cls.__name__: cls for cls in (Trajectory, Segment, Message, Image, Tool, ToolCall, Work)
}


def write(path: Path, value: object) -> None:
    """A JSON document, with its arrays in a safetensors file beside it."""
    arrays: dict[str, NDArray[Any]] = {}

    def encode(x: Any) -> Any:
        """Every JSON object has one key, which names its kind."""
        if isinstance(x, list):
            return list(map(encode, x))
        if isinstance(x, tuple):
            return {"tuple": list(map(encode, x))}
        if isinstance(x, dict):
            return {"dict": [[key, encode(item)] for key, item in x.items()]}
        if isinstance(x, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.ascontiguousarray(x)
            return {"array": name}
        if type(x) in _RECORDS.values():
            return {type(x).__name__: [encode(getattr(x, field.name)) for field in fields(x)]}
        return x

    try:
        text = json.dumps({"version": FORMAT_VERSION, "value": encode(value)})
    except TypeError as error:
        raise UserError(f"a paused environment's state must be JSON values: {error}") from error
    path.write_text(text)
    save_file(arrays, path.with_suffix(".safetensors"))


def read(path: Path) -> Any:
    document = json.loads(path.read_bytes())
    if (version := document.get("version")) != FORMAT_VERSION:
        raise UserError(f"{path}: version: this k3 reads {FORMAT_VERSION}, got {version!r}")
    arrays = load_file(path.with_suffix(".safetensors"))

    def decode(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(decode, x))
        if not isinstance(x, dict):
            return x
        ((kind, content),) = x.items()
        match kind:
            case "tuple":
                return tuple(decode(content))
            case "dict":
                return {key: decode(item) for key, item in content}
            case "array":
                return arrays[content]
        return _RECORDS[kind](*decode(content))

    return decode(document["value"])


@dataclass(frozen=True)
class PromptSource:
    """An endless series of problems, each of which is answered `samples` times."""

    assignment: Callable[[int], Assignment]
    """Depends on the problem's number alone."""
    problems: int
    """In flight at once."""
    samples: int
    seed: int


@dataclass(frozen=True)
class RolloutGroup:
    number: int
    first_step: int
    episodes: list[Episode]

    @property
    def unfinished(self) -> int:
        return sum(not episode.done for episode in self.episodes)

    @property
    def kept(self) -> list[Episode]:
        """Those that are not masked."""
        return [episode for episode in self.episodes if not episode.trajectory.failure]


class Rollouts:
    """One rank's share of the prompts. With `finish` at 1, each step plays all of it to its end."""

    def __init__(
        self,
        scheduler: RolloutScheduler,
        prompts: PromptSource,
        config: RolloutsConfig,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.scheduler, self.prompts, self.config = scheduler, prompts, config
        self.groups: list[RolloutGroup] = []
        self._places = range(rank, prompts.problems, ranks)
        self._name = f"rollouts-{rank}-of-{ranks}.json"
        self._drawn = 0

    @property
    def unfinished(self) -> int:
        return sum(group.unfinished for group in self.groups)

    def collect(self, index: int) -> list[RolloutGroup]:
        """Samples step `index` under the engine's weights, and returns the complete groups."""
        if self.config.tool_passes is not None:
            self.scheduler.settle()
        in_flight = self._top_up(index)
        wanted, limit = math.ceil(self.config.finish * in_flight), self.config.max_staleness
        overdue = [g for g in self.groups if limit is not None and index - g.first_step >= limit]
        ending = self.scheduler.play([group.episodes for group in self.groups], index)
        for ended, _ in enumerate(ending, 1):
            if (
                ended >= wanted
                and not any(group.unfinished for group in overdue)
                and not all(group.unfinished for group in self.groups)
            ):
                break
        self.scheduler.pause()
        complete = [group for group in self.groups if not group.unfinished]
        self.groups = [group for group in self.groups if group.unfinished]
        return complete

    def _top_up(self, index: int) -> int:
        work, share = self.prompts, len(self._places)
        in_flight = self.unfinished
        while in_flight + work.samples <= share * work.samples:
            block, place = divmod(self._drawn, share)
            number = block * work.problems + self._places[place]
            assignment = work.assignment(number)
            seeds = (derive(work.seed, number, sample) for sample in range(work.samples))
            self.groups.append(RolloutGroup(number, index, [Episode(assignment, s) for s in seeds]))
            self._drawn += 1
            in_flight += work.samples
        return in_flight

    def save(self, folder: Path) -> None:
        """The paused episodes with their environments, and the ended ones of their groups."""
        self.scheduler.settle()
        paused = [e for group in self.groups for e in group.episodes if e.started and not e.done]
        asked = {e: self.scheduler.hosts(EnvHost.snapshot, e.seed) for e in paused}
        snapshots = {}
        for episode, snapshot in asked.items():
            try:
                snapshots[episode] = snapshot.result()
            except InfrastructureError as error:
                episode.mask(str(error))
                self.scheduler.hosts(EnvHost.end, episode.seed)
        groups = [
            [g.number, g.first_step, [[_progress(e), snapshots.get(e)] for e in g.episodes]]
            for g in self.groups
        ]
        state = {"drawn": self._drawn, "share": len(self._places), "groups": groups}
        write(folder / self._name, state)

    def restore(self, folder: Path) -> None:
        """Another number of ranks deals the groups out again, and starts on a new block."""
        rank, ranks = self._places.start, self._places.step
        if (own := folder / self._name).exists():
            state = read(own)
            self._drawn, groups = state["drawn"], state["groups"]
        else:
            states = [read(path) for path in folder.glob("rollouts-*.json")]
            blocks = max(math.ceil(s["drawn"] / s["share"]) for s in states if s["share"])
            self._drawn = blocks * len(self._places)
            groups = sorted(group for s in states for group in s["groups"])[rank::ranks]
        resuming = {}
        for number, first_step, saved in groups:
            assignment = self.prompts.assignment(number)
            episodes = [Episode(assignment, **progress) for progress, _ in saved]
            self.groups.append(RolloutGroup(number, first_step, episodes))
            for e, (_, snapshot) in zip(episodes, saved, strict=True):
                if snapshot:
                    problem = assignment.problem
                    resuming[e] = self.scheduler.hosts(EnvHost.resume, e.seed, problem, snapshot)
        for episode, resumed in resuming.items():
            try:
                resumed.result()
            except InfrastructureError as error:
                episode.mask(str(error))


def _progress(episode: Episode) -> dict[str, Any]:
    """Its assignment follows from its number."""
    return {f.name: getattr(episode, f.name) for f in fields(episode) if f.name != "assignment"}
