"""From a recipe's entries to environments, and a domain's as one source of problems."""

import copy
import difflib
import json
import pkgutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from random import Random

from pydantic import JsonValue

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import Domain, DomainConfig, EnvConfig, TasksConfig
from k3.data.corpus import HELD_OUT_PERCENT, Split, split_of
from k3.envs.env import Content, Env
from k3.errors import UserError
from k3.records.message import Message
from k3.seeds import derive

# From a recipe's entry to an environment. A module is imported only when it is asked for.

BUILT_IN = {
    "arithmetic": "k3.envs.arithmetic:Arithmetic",
    "digits": "k3.envs.arithmetic:Digits",
    "mathematics": "k3.envs.mathematics.env:Mathematics",
    "knowledge": "k3.envs.knowledge:Knowledge",
    "search": "k3.envs.search:Search",
    "pictures": "k3.envs.images:Pictures",
    "needle": "k3.envs.needle:Needle",
    "ledger": "k3.envs.ledger:Ledger",
    "assistant": "k3.envs.assistant:Assistant",
    "research": "k3.envs.search:Research",
    "writing": "k3.envs.writing:Writing",
    "autonomous": "k3.envs.autonomous:Autonomous",
    "linear-function": "k3.envs.coding.functions:LinearFunction",
    "functions": "k3.envs.coding.functions:Functions",
    "repair": "k3.envs.coding.repair:Repair",
    "kernel": "k3.envs.coding.kernel:Kernel",
    "web-page": "k3.envs.coding.web:WebPage",
}

_BUILDING = threading.RLock()


def env_class(name: str) -> type[Env]:
    if name not in BUILT_IN and ":" not in name:
        nearest = difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0)[0]
        raise ValueError(f"unknown environment {name!r}; did you mean {nearest!r}?")
    found = pkgutil.resolve_name(BUILT_IN.get(name, name))
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise TypeError(f"{name} is not a subclass of k3.envs.Env")
    return found


def arguments(config: EnvConfig) -> dict[str, JsonValue]:
    """Of the environment's class."""
    levels, given = env_class(config.name).levels, dict(config.options)
    if config.level > levels:
        raise ValueError(f"level must be at most {levels} for {config.name}")
    if levels > 1 and "level" in given:
        raise ValueError("level is a key of its own, beside name and options")
    if config.file and config.level > 1:
        raise ValueError("a file's problems have no levels")
    return (
        given
        | ({"level": config.level} if levels > 1 else {})
        | ({"file": config.file} if config.file else {})
    )


def build(config: EnvConfig, sandbox: SandboxConfig | None = None) -> Env:
    """An instance for one episode."""
    local = config.file and Path(config.file).exists()
    edited = Path(str(config.file)).stat().st_mtime_ns if local else 0
    entry = json.dumps(arguments(config))
    with _BUILDING:
        env = copy.copy(_prototype(env_class(config.name), entry, edited))
    if sandbox:
        env.sandbox_config = sandbox
    if config.harness:
        from k3.envs.harness import Harnessed

        return Harnessed(env, config.harness)
    return env


@lru_cache(maxsize=64)
def _prototype(cls: type[Env], entry: str, edited: int) -> Env:
    return cls(**json.loads(entry))


# A domain's environments as one source of problems.

__all__ = ["Problem", "Task", "draw", "env_class", "tasks_of"]

PATIENCE = 2000
"""Draws in a row without a new problem, after which an environment counts as exhausted."""


@dataclass(frozen=True)
class Problem:
    source: EnvConfig
    content: Content

    def start(self, sandbox: SandboxConfig | None = None) -> tuple[Env, list[Message]]:
        """A new episode, which the caller closes, and its first messages."""
        env = build(self.source, sandbox)
        try:
            return env, list(env.start(self.content))
        except BaseException:
            env.close()
            raise

    def resume(self, snapshot: Content, sandbox: SandboxConfig | None = None) -> Env:
        """A paused episode, in any process."""
        env = build(self.source, sandbox)
        try:
            env.restore(snapshot)
        except BaseException:
            env.close()
            raise
        return env


@dataclass(frozen=True)
class Task:
    domain: Domain
    config: DomainConfig

    def distinct(self, split: Split, count: int, seed: int = 0) -> list[Problem]:
        """Different problems, from each environment by its weight; fewer if one runs out."""
        total = sum(source.weight for source in self.config.envs)
        problems: list[Problem] = []
        for index, source in enumerate(self.config.envs):
            share = max(1, round(count * source.weight / total))
            # Two entries of one environment must not draw the same numbers.
            repeats = [other.name for other in self.config.envs[:index]].count(source.name)
            rng = Random(derive(seed, source.name) + repeats)
            problems += islice(draw(source, split, rng), share)
        return problems

    def sample(self, count: int, rng: Random) -> list[Problem]:
        """Training problems, drawn independently."""
        weights = [source.weight for source in self.config.envs]
        sources = rng.choices(self.config.envs, weights, k=count)
        return [next(draw(source, "train", rng)) for source in sources]


def tasks_of(config: TasksConfig) -> list[Task]:
    return [Task(domain, own) for domain, own in config.items()]


def draw(source: EnvConfig, split: Split | None, rng: Random) -> Iterator[Problem]:
    """Different problems, until there are no more. With no split, from all three."""
    env, misses = build(source), 0
    seen: set[str] = set()
    while misses < PATIENCE:
        content = env.generate(rng)
        identity = env.identity(content)
        misses += 1
        if split in (None, split_of(identity)) and identity not in seen:
            seen.add(identity)
            misses = 0
            yield Problem(source, content)
    if not seen:
        owner = source.file or f"the environment {source.name}"
        raise UserError(
            f"{owner} has no problem in the {split} split; a hash holds {HELD_OUT_PERCENT}% out "
            "for development and as many for testing, so give it a few dozen or more"
        )
