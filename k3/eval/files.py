"""A model on a user's file of problems, with each reply and its verdict written as it comes."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError

from k3.config.tasks import Effort
from k3.data.read.problems import KEYS, Exercise, problem_of
from k3.data.read.records import read_records
from k3.envs import Problem, Task, benchmark_env
from k3.envs.instructions.rules import follows
from k3.envs.task import build
from k3.errors import UserError
from k3.eval.statistics import Sample
from k3.records.storage import digest

if TYPE_CHECKING:
    from k3.eval.evaluator import EpisodeResult, Evaluated

AT_ONCE = 256
"""Problems that are answered together, and so the most that an interruption loses."""


def environment_for(file: str) -> str:
    """The built-in environment whose verifier suits a file's problems."""
    if known := benchmark_env(file):
        return known
    records = read_records(file, problem_of, KEYS)
    answers = [record.answer for record in records if not isinstance(record, Exercise)]
    if 2 * len(answers) < len(records):
        return "functions"
    numeric = sum(bool(re.search(r"[\d\\]", answer)) for answer in answers)
    return "mathematics" if 2 * numeric > len(answers) else "knowledge"


@dataclass(frozen=True)
class Graded:
    """One line of the file of replies."""

    model: str
    problem: int
    """Its place among those that were asked, from 1."""
    id: Any
    """The file's own name for it, if it has one."""
    verdict: str
    """`correct`, `partial` or `wrong`; by reward functions, `scored` or `abstained`."""
    reward: float | None
    rewards: dict[str, float | None]
    prompt: str
    reply: str
    thinking: str
    tool_calls: list[dict[str, Any]]
    tokens: int | None
    well_formed: bool
    """False of a reply that does not parse or was cut short."""
    instructions: list[tuple[str, bool]] = field(default_factory=list)
    """Of IFEval: the kind of each, and whether the reply follows it."""
    problem_digest: str = ""
    """Of the problem with its answer, its scorer and `max_tokens`, to pair two files' replies."""
    version: Literal[1] = 1

    @classmethod
    def of(
        cls, model: str, task: Task, number: int, problem: Problem, result: "EpisodeResult"
    ) -> "Graded":
        asked = next((m.text for m in reversed(result.messages) if m.role == "user"), "")
        turns = [message for message in result.messages if message.role == "assistant"]
        turns = turns[-len(result.parsed) :]
        reward = None if math.isnan(result.reward) else result.reward
        if reward is None or problem.full_marks is None:
            verdict = "abstained" if reward is None else "scored"
        else:
            verdict = "correct" if reward >= 1 else "partial" if reward > 0 else "wrong"
        reply = turns[-1].text if turns else ""
        rules = problem.content["rules"] if problem.source.name == "instructions" else ()
        return cls(
            model,
            number,
            problem.content.get("id", problem.content.get("key")),
            verdict,
            reward,
            dict(result.rewards),
            prompt=asked,
            reply=reply,
            thinking=turns[-1].thinking if turns else "",
            tool_calls=[
                {"name": c.name, "arguments": c.arguments} for t in turns for c in t.tool_calls
            ],
            tokens=None if math.isnan(result.written) else int(result.written),
            well_formed=all(result.parsed),
            instructions=[(r["kind"], follows(reply, r["kind"], r["arguments"])) for r in rules],
            problem_digest=_digest(task, problem),
        )


def _digest(task: Task, problem: Problem) -> str:
    source, content, config = problem.source, problem.content, task.config
    identity = problem.guard(build(source, task.sandbox).identity, content)
    return digest([source.name, identity, content, config.rewards, config.max_tokens])[:16]


def read_replies(path: Path, task: Task, problems: Sequence[Problem]) -> list[Graded]:
    """The first model's in a file that `k3 eval` wrote, which must be to these very problems."""
    adapter, rows = TypeAdapter(Graded), []
    for number, line in enumerate(path.read_bytes().removeprefix(BOM_UTF8).splitlines(), 1):
        try:
            # Python's parser, since a reply may hold half of a surrogate pair.
            rows += [adapter.validate_python(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            cause = ": ".join([*map(str, first["loc"]), first["msg"]]) if first else "not JSON"
            raise UserError(f"{path}:{number}: not a reply that k3 eval wrote: {cause}") from None
    known = {row.problem_digest: row for row in reversed(rows) if row.model == rows[0].model}
    digests = [_digest(task, problem) for problem in problems]
    if missing := [number for number, own in enumerate(digests, 1) if own not in known]:
        raise UserError(
            f"{path} has no reply to {len(missing):,} of these {len(problems):,} problems, such as "
            f"number {missing[0]}; give the --file, --limit, --max-tokens and scorer that wrote it"
        )
    return [replace(known[own], problem=number) for number, own in enumerate(digests, 1)]


def grade(
    name: str, model: "Evaluated", task: Task, problems: Sequence[Problem], effort: Effort | None
) -> Iterator[list[Graded]]:
    """Greedily, a batch at a time."""
    from k3.eval.evaluator import EvalSet

    for first in range(0, len(problems), AT_ONCE):
        batch = problems[first : first + AT_ONCE]
        pairs = zip(batch, EvalSet(task, batch).evaluate(model, effort, 0).attempts, strict=True)
        yield [Graded.of(name, task, number, *pair) for number, pair in enumerate(pairs, first + 1)]


def file_samples(graded: Sequence[Graded], task: Task) -> list[Sample]:
    what = "mean reward" if task.config.rewards else "success"
    columns = {"success": (what, [own.reward for own in graded])}
    if len(task.config.rewards) > 1:
        for name in dict.fromkeys(name for own in graded for name in own.rewards):
            columns[f"reward/{name}"] = (name, [own.rewards.get(name) for own in graded])
    columns["parsed"] = ("replies that end and parse", [own.well_formed for own in graded])
    samples = [Sample(key, name, np.array(row, float)) for key, (name, row) in columns.items()]
    if any(own.instructions for own in graded):
        followed = np.array([sum(ok for _, ok in own.instructions) for own in graded], float)
        asked = np.array([len(own.instructions) for own in graded], float)
        samples.insert(1, Sample("instructions", "instructions followed", followed, asked, True))
    return samples


def flipped(ours: Sequence[Graded], theirs: Sequence[Graded]) -> list[tuple[Graded, Graded]]:
    """The problems on which two models' rewards differ, from the first's largest gain down."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if None not in (a.reward, b.reward)]
    differing = (pair for pair in pairs if pair[0].reward != pair[1].reward)
    return sorted(differing, key=lambda pair: (pair[1].reward or 0) - (pair[0].reward or 0))
