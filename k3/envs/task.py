"""From a recipe's entries to environments, and a domain's as one source of problems."""

import copy
import difflib
import json
import logging
import pkgutil
import reprlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import NamedTuple

from pydantic import JsonValue

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import TIMEOUT_SECONDS, Domain, DomainConfig, EnvConfig
from k3.data.corpus import HELD_OUT_PERCENT, Split
from k3.data.read.fields import FileRecord
from k3.data.read.records import source_records
from k3.envs.env import Content, Env
from k3.envs.guard import Guard
from k3.errors import UserError
from k3.records.message import Message
from k3.seeds import derive

# Named by their paths, so that a module is imported only when it is asked for.
BUILT_IN = {
    "arithmetic": "k3.envs.arithmetic:Arithmetic",
    "digits": "k3.envs.arithmetic:Digits",
    "mathematics": "k3.envs.mathematics.env:Mathematics",
    "instructions": "k3.envs.instructions.env:Instructions",
    "function_calls": "k3.envs.function_calls.env:FunctionCalls",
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
PROMPTS, GYM = "prompts", "reasoning-gym"
ADAPTERS = {PROMPTS: "k3.envs.prompts:Prompts", GYM: "k3.envs.gym:ReasoningGym"}
"""Built in too, but with no problems until their options name some."""


class BenchmarkFile(NamedTuple):
    name: str
    columns: tuple[str, ...]


BENCHMARKS = {
    "instructions": BenchmarkFile("IFEval", ("key", "prompt", "instruction_id_list", "kwargs")),
    "function_calls": BenchmarkFile("BFCL", ("id", "question", "function")),
}
"""By the environment that reads each."""

PATIENCE = 2000
"""Draws in a row without a new problem, after which an environment counts as exhausted."""

_SET_ASIDE: dict[str, set[str]] = defaultdict(set)
"""The identities of each source's problems that their own solution cannot pass."""
_BUILDING = threading.RLock()


def env_class(name: str) -> type[Env]:
    known = BUILT_IN | ADAPTERS
    if name not in known and ":" not in name:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ValueError(f"unknown environment {name!r}; did you mean {nearest!r}?")
    found = pkgutil.resolve_name(known.get(name, name))
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise TypeError(f"{name} is not a subclass of k3.envs.Env")
    return found


def benchmark_env(file: str) -> str | None:
    """The environment that reads it, if its first record is in the form of a public benchmark."""
    known = {column for benchmark in BENCHMARKS.values() for column in benchmark.columns}
    records = islice(source_records(file, known), 100)
    fields = next((record.fields for record in records if isinstance(record, FileRecord)), {})
    return next((env for env, own in BENCHMARKS.items() if fields.keys() >= {*own.columns}), None)


def arguments(config: EnvConfig) -> dict[str, JsonValue]:
    """Of the environment's class."""
    levels, given = env_class(config.name).levels, dict(config.options)
    if config.level > levels:
        raise ValueError(f"level must be at most {levels} for {config.name}")
    if levels > 1 and "level" in given:
        raise ValueError("level is a key of its own, beside name and options")
    if config.file and config.level > 1:
        raise ValueError("a file's problems have no levels")
    if config.columns and not config.file:
        raise ValueError("columns needs a file")
    return (
        given
        | ({"level": config.level} if levels > 1 else {})
        | ({"file": config.file} if config.file else {})
        | ({"columns": dict(config.columns)} if config.columns else {})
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


def guard_of(source: EnvConfig, seconds: float, content: Content | None = None) -> Guard:
    """A built-in environment needs none, unless its harness has a user's tools."""
    if ":" not in source.name and not any(harness.tools for harness in source.harness):
        return Guard(f"the environment {source.name}", "", None)
    problem = "" if content is None else f"the problem {str(content)[:200]}"
    return Guard(f"the environment {source.name}", problem, seconds)


def label(source: EnvConfig) -> str:
    """`mathematics`, or `mathematics-3` at level 3; of reasoning-gym, the generator's name."""
    if source.name == GYM:
        return str(source.options.get("dataset", GYM))
    return source.name.rpartition(":")[2] + (f"-{source.level}" if source.level > 1 else "")


@dataclass(frozen=True)
class Problem:
    source: EnvConfig
    content: Content
    timeout_seconds: float = field(default=TIMEOUT_SECONDS, compare=False)
    """For each call of a user's code."""

    @property
    def guard(self) -> Guard:
        return guard_of(self.source, self.timeout_seconds, self.content)

    @property
    def full_marks(self) -> float | None:
        """None if reward functions score it, since they may give any value."""
        return None if self.source.name == PROMPTS else env_class(self.source.name).full_marks

    def start(self, sandbox: SandboxConfig | None = None) -> tuple[Env, list[Message]]:
        """A new episode, which the caller closes, and its first messages."""
        guard = self.guard
        env = guard(build, self.source, sandbox)
        try:
            messages = guard(env.start, self.content)
            if not (are_messages(messages) and messages):
                culprit = env.prompt if type(env).start.__module__ == Env.__module__ else env.start
                what = f"began with {reprlib.repr(messages)}, not a list of Message,"
                raise guard.wrong(culprit, what)
        except BaseException:
            guard(env.close)
            raise
        return env, list(messages)

    def resume(self, snapshot: Content, sandbox: SandboxConfig | None = None) -> Env:
        """A paused episode, in any process."""
        guard = self.guard
        env = guard(build, self.source, sandbox)
        try:
            guard(env.restore, snapshot)
        except BaseException:
            guard(env.close)
            raise
        return env


def are_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(part, Message) for part in value)


@dataclass(frozen=True)
class Task:
    """A domain as a source of problems, whether it lists environments or a file of prompts."""

    domain: Domain
    config: DomainConfig
    sandbox: SandboxConfig | None = field(default=None, compare=False)
    """The site's, for an environment that runs a problem's own solution before it is drawn."""

    @property
    def sources(self) -> Sequence[EnvConfig]:
        config = self.config
        if not config.prompts:
            return config.envs
        options = {"rewards": list(config.rewards), "weights": list(config.reward_weights or ())}
        entry = {"name": PROMPTS, "file": config.prompts, "columns": config.columns}
        return (EnvConfig.model_validate(entry | {"options": options}),)

    @property
    def labels(self) -> list[str]:
        """One for each source, with `-b` and so on for those that would share theirs."""
        labels, seen = [], Counter[str]()
        for name in map(label, self.sources):
            rounds, letter = divmod(seen[name], len(ascii_lowercase))
            suffix = f"-{ascii_lowercase[letter] * (rounds + 1)}" if seen[name] else ""
            labels.append(name + suffix)
            seen[name] += 1
        return labels

    @property
    def budgets_thinking(self) -> bool:
        """Whether only thinking counts against a budget, or all that the model writes."""
        counts = self.config.budget_counts
        return counts == "thinking" if counts else self.domain == "general"

    def key(self, place: int) -> str:
        """Where the recipe declares that one of `sources`."""
        return f"tasks.{self.domain}" + ("" if self.config.prompts else f".envs.{place}")

    def place_of(self, problem: Problem) -> int:
        """Among `sources`. Two entries may be equal, so its very own is looked for first."""
        sources = self.sources
        own = [place for place, source in enumerate(sources) if source is problem.source]
        return own[0] if own else sources.index(problem.source)

    def problem(self, place: int, content: Content) -> Problem:
        return Problem(self.sources[place], content, self.config.timeout_seconds)

    def distinct(self, split: Split, count: int, seed: int = 0) -> list[Problem]:
        """Different problems, from each environment by its weight; fewer if one runs out."""
        sources = self.sources
        total = sum(source.weight for source in sources)
        problems: list[Problem] = []
        for index, source in enumerate(sources):
            share = max(1, round(count * source.weight / total))
            # Two entries of one environment must not draw the same numbers.
            repeats = [other.name for other in sources[:index]].count(source.name)
            rng = Random(derive(seed, source.name) + repeats)
            problems += islice(self.draw(source, split, rng), share)
        return problems

    def sample(self, count: int, rng: Random) -> list[Problem]:
        """Training problems, drawn independently."""
        sources = self.sources
        chosen = rng.choices(sources, [source.weight for source in sources], k=count)
        return [next(self.draw(source, "train", rng)) for source in chosen]

    def draw(self, source: EnvConfig, split: Split, rng: Random) -> Iterator[Problem]:
        return draw(source, split, rng, self.config.timeout_seconds, self.sandbox)


def tasks_of(
    config: Mapping[str, DomainConfig], sandbox: SandboxConfig | None = None
) -> list[Task]:
    return [Task(domain, own, sandbox) for domain, own in config.items()]


def draw(
    source: EnvConfig,
    split: Split | None,
    rng: Random,
    seconds: float = TIMEOUT_SECONDS,
    sandbox: SandboxConfig | None = None,
) -> Iterator[Problem]:
    """Different problems, until there are no more. With no split, from all three."""
    guard = guard_of(source, seconds)
    env = guard(build, source, sandbox)
    if env.benchmark and split == "train":
        raise UserError(
            f"{source.file} is {env.benchmark}'s file, which is for measuring only; "
            "list it under evaluate.benchmarks, and train on problems of another source"
        )
    seen, aside = set[str](), set[str]()

    def new() -> Content | None:
        for _ in range(PATIENCE):
            if not isinstance(content := env.generate(rng), dict):
                raise guard.wrong(env.generate, f"drew {reprlib.repr(content)}, not a dict,")
            fits = split is None or env.split(content) == split
            if fits and (own := env.identity(content)) not in seen:
                if _is_kept(source, env, content):
                    seen.add(own)
                    return content
                aside.add(own)
        return None

    while (content := guard(new)) is not None:
        yield Problem(source, content, seconds)
    if not seen:
        owner = _owner(source)
        if aside:
            raise UserError(f"{owner}: none of {len(aside)} problems passes with its own solution")
        least = "three different prompts" if source.name == PROMPTS else "a few dozen"
        raise UserError(
            f"{owner} has no problem in the {split} split; a hash holds {HELD_OUT_PERCENT}% out "
            f"for development and as many for testing, so give it {least} or more"
        )


def every_problem(
    source: EnvConfig, limit: int | None = None, sandbox: SandboxConfig | None = None
) -> list[Problem]:
    """Whatever their split. A file's come in its order, and a `limit` takes a seeded sample."""
    guard, rng = guard_of(source, TIMEOUT_SECONDS), Random(0)
    env = guard(build, source, sandbox)
    if listed := guard(env.listed):
        places = rng.sample(range(len(listed)), min(len(listed), limit or len(listed)))
        contents = [listed[index] for index in sorted(places)]
    else:
        contents = guard(_drawn_out, env, rng, limit)
    kept = [Problem(source, own) for own in contents if guard(_is_kept, source, env, own)]
    if aside := len(contents) - len(kept):
        if not kept:
            raise UserError(
                f"{_owner(source)}: none of {aside} problems passes with its own solution"
            )
        logging.getLogger(__name__).warning(
            "%s: %d of %d problems are set aside", _owner(source), aside, len(contents)
        )
    return kept


def _owner(source: EnvConfig) -> str:
    return source.file or f"the environment {source.name}"


def _is_kept(source: EnvConfig, env: Env, content: Content) -> bool:
    """Counts those that are not, and warns of the first few and then ever more rarely."""
    if env.is_solvable(content):
        return True
    aside, identity = _SET_ASIDE[source.model_dump_json()], env.identity(content)
    if identity not in aside:
        aside.add(identity)
        if len(aside) <= 10 or len(aside).bit_count() == 1:
            logging.getLogger(__name__).warning(
                "%s: %s is set aside, since its own solution does not pass (%d so far)",
                *(_owner(source), env.describe(content), len(aside)),
            )
    return False


def _drawn_out(env: Env, rng: Random, limit: int | None) -> list[Content]:
    problems: dict[str, Content] = {}
    misses = 0
    # With this many misses in a row for each known problem, one is left out with a chance of e⁻³⁰.
    while misses < 30 * (len(problems) + 1) and len(problems) != limit:
        content, misses = env.generate(rng), misses + 1
        if (identity := env.identity(content)) not in problems:
            problems[identity], misses = content, 0
    return list(problems.values())
