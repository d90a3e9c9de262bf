"""A domain's environments as one source of problems."""

import difflib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random

from k3.config.tasks import DOMAINS, Domain, DomainConfig, EnvConfig, TasksConfig
from k3.data.splits import Split, split_of
from k3.envs.arithmetic import Arithmetic
from k3.envs.coding import LinearFunction
from k3.envs.digits import Digits
from k3.envs.env import Content, Env
from k3.envs.ledger import Ledger
from k3.errors import UserError
from k3.records.message import Message
from k3.seeds import derive

BUILT_IN: dict[str, type[Env]] = {
    "arithmetic": Arithmetic,
    "digits": Digits,
    "ledger": Ledger,
    "linear-function": LinearFunction,
}
PATIENCE = 2000
"""Draws in a row without a new problem, after which an environment counts as exhausted."""


@dataclass(frozen=True)
class Problem:
    source: EnvConfig
    content: Content

    def start(self) -> tuple[Env, list[Message]]:
        """A new episode, and its first messages."""
        env = build(self.source)
        return env, list(env.start(self.content))


def env_class(name: str) -> type[Env]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        nearest = difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0)[0]
        raise ValueError(f"unknown environment {name!r}; did you mean {nearest!r}?")
    found = pkgutil.resolve_name(name)
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise TypeError(f"{name} is not a subclass of k3.envs.Env")
    return found


def build(config: EnvConfig) -> Env:
    return env_class(config.name)(**config.options)


@dataclass(frozen=True)
class Task:
    domain: Domain
    config: DomainConfig

    def distinct(self, split: Split, count: int, seed: int = 0) -> list[Problem]:
        """Different problems, from each environment by its weight; fewer if one runs out."""
        total = sum(source.weight for source in self.config.envs)
        problems: list[Problem] = []
        for source in self.config.envs:
            share = max(1, round(count * source.weight / total))
            problems += islice(draw(source, split, Random(derive(seed, source.name))), share)
        return problems

    def sample(self, count: int, rng: Random) -> list[Problem]:
        """Training problems, drawn independently."""
        weights = [source.weight for source in self.config.envs]
        sources = rng.choices(self.config.envs, weights, k=count)
        return [next(draw(source, "train", rng)) for source in sources]


def tasks_of(config: TasksConfig) -> list[Task]:
    return [Task(domain, config.of(domain)) for domain in DOMAINS]


def draw(source: EnvConfig, split: Split, rng: Random) -> Iterator[Problem]:
    env, misses = build(source), 0
    seen: set[str] = set()
    while misses < PATIENCE:
        content = env.generate(rng)
        identity = env.identity(content)
        misses += 1
        if split_of(identity) == split and identity not in seen:
            seen.add(identity)
            misses = 0
            yield Problem(source, content)
    if not seen:
        raise UserError(f"the environment {source.name} has no problem in the {split} split")
