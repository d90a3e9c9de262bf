"""A domain's environments as one source of problems."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import DOMAINS, Domain, DomainConfig, EnvConfig, TasksConfig
from k3.data.splits import HELD_OUT_PERCENT, Split, split_of
from k3.envs.env import Content, Env
from k3.envs.registry import build, env_class
from k3.errors import UserError
from k3.records.message import Message
from k3.seeds import derive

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
    return [Task(domain, config.of(domain)) for domain in DOMAINS]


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
