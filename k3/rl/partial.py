"""Partial rollouts: steps that need not wait for their longest episodes, which can be saved."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from k3.config.rl import RolloutsConfig
from k3.envs import Work
from k3.errors import UserError
from k3.records.batch import Segment, Trajectory
from k3.records.message import Image, Message, Tool, ToolCall
from k3.rl.episode import Assignment, Episode, RolloutScheduler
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

    def is_due(self, index: int, max_staleness: int | None) -> bool:
        """Whether step `index` is the last that may train on it."""
        return max_staleness is not None and index - self.first_step >= max_staleness


class PromptShare:
    """One rank's share of the problems: the next to draw, and the file of those in flight."""

    def __init__(self, prompts: PromptSource, rank: int, ranks: int) -> None:
        self.prompts = prompts
        self._places = range(rank, prompts.problems, ranks)
        self._name = f"rollouts-{rank}-of-{ranks}.json"
        self._drawn = 0

    @property
    def problems(self) -> int:
        return len(self._places)

    def draw(self, index: int) -> RolloutGroup:
        """The next group, which starts in step `index`."""
        prompts = self.prompts
        block, place = divmod(self._drawn, self.problems)
        number = block * prompts.problems + self._places[place]
        self._drawn += 1
        assignment = prompts.assignment(number)
        seeds = (derive(prompts.seed, number, sample) for sample in range(prompts.samples))
        return RolloutGroup(number, index, [Episode(assignment, seed) for seed in seeds])

    def save(self, folder: Path, groups: Iterable[RolloutGroup]) -> None:
        """Each episode under way has its snapshot."""
        saved = [[g.number, g.first_step, [_saved(e) for e in g.episodes]] for g in groups]
        write(folder / self._name, {"drawn": self._drawn, "share": self.problems, "groups": saved})

    def restore(self, folder: Path) -> list[RolloutGroup]:
        """Another number of ranks deals the groups out again, and starts on a new block."""
        rank, ranks = self._places.start, self._places.step
        if (own := folder / self._name).exists():
            state = read(own)
            self._drawn, saved = state["drawn"], state["groups"]
        else:
            states = [read(path) for path in folder.glob("rollouts-*.json")]
            blocks = max(math.ceil(s["drawn"] / s["share"]) for s in states if s["share"])
            self._drawn = blocks * self.problems
            saved = sorted(group for s in states for group in s["groups"])[rank::ranks]
        groups = []
        for number, first_step, parts in saved:
            assignment = self.prompts.assignment(number)
            episodes = [Episode(assignment, **progress, snapshot=env) for progress, env in parts]
            groups.append(RolloutGroup(number, first_step, episodes))
        return groups


def _saved(episode: Episode) -> list[Any]:
    """Its progress and its environment. Its assignment follows from its number."""
    names = [own.name for own in fields(episode) if own.name not in ("assignment", "snapshot")]
    progress = {name: getattr(episode, name) for name in names}
    return [progress, episode.snapshot if episode.under_way else None]


class Rollouts:
    """A rank plays its share of the prompts itself. With `finish` at 1, a step ends them all."""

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
        self._share = PromptShare(prompts, rank, ranks)

    @property
    def unfinished(self) -> int:
        return sum(group.unfinished for group in self.groups)

    def collect(self, index: int) -> list[RolloutGroup]:
        """Samples step `index` under the engine's weights, and returns the complete groups."""
        if self.config.tool_passes is not None:
            self.scheduler.settle()
        room = self._share.problems * self.prompts.samples - self.unfinished
        self.groups += [self._share.draw(index) for _ in range(room // self.prompts.samples)]
        wanted = math.ceil(self.config.finish * self.unfinished)
        overdue = [g for g in self.groups if g.is_due(index, self.config.max_staleness)]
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

    def save(self, folder: Path) -> None:
        """The paused episodes with their environments, and the ended ones of their groups."""
        self.scheduler.snapshot(episode for group in self.groups for episode in group.episodes)
        self._share.save(folder, self.groups)

    def restore(self, folder: Path) -> None:
        self.groups = self._share.restore(folder)
        self.scheduler.resume(episode for group in self.groups for episode in group.episodes)
