"""A model on a user's file of problems, with each reply and its verdict written as it comes."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from k3.config.tasks import Effort
from k3.data.read.problems import KEYS, Exercise, problem_of
from k3.data.read.records import read_records
from k3.envs import Problem, Task, benchmark_env
from k3.eval.statistics import Sample

if TYPE_CHECKING:
    from k3.eval.evaluator import EpisodeResult, Evaluated

REPLIES_VERSION = 1
AT_ONCE = 64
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
    version: int = REPLIES_VERSION

    @classmethod
    def of(cls, model: str, number: int, problem: Problem, result: "EpisodeResult") -> "Graded":
        asked = next((m.text for m in reversed(result.messages) if m.role == "user"), "")
        turns = [message for message in result.messages if message.role == "assistant"]
        turns = turns[-len(result.parsed) :]
        reward = None if math.isnan(result.reward) else result.reward
        if reward is None or problem.full_marks is None:
            verdict = "abstained" if reward is None else "scored"
        else:
            verdict = "correct" if reward >= 1 else "partial" if reward > 0 else "wrong"
        return cls(
            model,
            number,
            problem.content.get("id", problem.content.get("key")),
            verdict,
            reward,
            dict(result.rewards),
            prompt=asked,
            reply=turns[-1].text if turns else "",
            thinking=turns[-1].thinking if turns else "",
            tool_calls=[
                {"name": c.name, "arguments": c.arguments} for t in turns for c in t.tool_calls
            ],
            tokens=None if math.isnan(result.written) else int(result.written),
            well_formed=all(result.parsed),
        )


def grade(
    name: str, model: "Evaluated", task: Task, problems: Sequence[Problem], effort: Effort | None
) -> Iterator[list[Graded]]:
    """Greedily, a batch at a time."""
    from k3.eval.evaluator import EvalSet

    for first in range(0, len(problems), AT_ONCE):
        batch = problems[first : first + AT_ONCE]
        pairs = zip(batch, EvalSet(task, batch).evaluate(model, effort, 0).attempts, strict=True)
        yield [Graded.of(name, number, *pair) for number, pair in enumerate(pairs, first + 1)]


def file_samples(graded: Sequence[Graded], task: Task) -> list[Sample]:
    what = "mean reward" if task.config.rewards else "success"
    columns = {"success": (what, [own.reward for own in graded])}
    if len(task.config.rewards) > 1:
        for name in dict.fromkeys(name for own in graded for name in own.rewards):
            columns[f"reward/{name}"] = (name, [own.rewards.get(name) for own in graded])
    columns["parsed"] = ("replies that end and parse", [own.well_formed for own in graded])
    return [Sample(key, name, np.array(row, float)) for key, (name, row) in columns.items()]


def flipped(ours: Sequence[Graded], theirs: Sequence[Graded]) -> list[tuple[Graded, Graded]]:
    """The problems on which two models' rewards differ, from the first's largest gain down."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if None not in (a.reward, b.reward)]
    differing = (pair for pair in pairs if pair[0].reward != pair[1].reward)
    return sorted(differing, key=lambda pair: (pair[1].reward or 0) - (pair[0].reward or 0))
