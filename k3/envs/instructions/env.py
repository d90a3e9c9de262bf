"""Follow the rules of a request, and say something while doing so."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from random import Random
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from k3.config.data import Columns
from k3.data.corpus import Split
from k3.data.read.fields import FileRecord
from k3.data.read.records import read_records
from k3.envs.answers import thought
from k3.envs.env import Content, Env, Step, Style, draw_split, say
from k3.envs.instructions.generate import LAYOUTS, SHAPERS, compose, draw_kinds
from k3.envs.instructions.rules import CHECKS, VERDICTS, follows, is_in_language
from k3.envs.task import BENCHMARKS
from k3.envs.text import says_something
from k3.errors import UserError
from k3.records.message import Message

IFEVAL = BENCHMARKS["instructions"]

# A detector of languages is unsure of a sentence or two, and `says_something` asks for English.
_CASES = {"change_case:english_lowercase": str.islower, "change_case:english_capital": str.isupper}


class Instructions(Env):
    """A request has as many rules as its level, and a reply must follow them all.

    On IFEval's file that is all, so the mean is its strict accuracy by prompt. A generated request
    also wants a finished reply that says something of its own about the topic.
    """

    levels = 3
    proof_problems = 25

    def __init__(
        self,
        level: int = 1,
        file: str | None = None,
        columns: Columns | None = None,
        kinds: list[str] | None = None,
    ) -> None:
        """`kinds` are the rules to draw from; by default, all that can be drawn."""
        self.level, self.kinds = level, list(dict.fromkeys(kinds or SHAPERS))
        if unknown := [kind for kind in self.kinds if kind not in SHAPERS]:
            raise ValueError(f"kinds: {unknown[0]!r} is not one of {', '.join(SHAPERS)}")
        self.given = read_records(file, _ifeval_problem, IFEVAL.columns, 0, columns) if file else []
        self.benchmark, self.scores_malformed = IFEVAL.name if file else "", bool(file)

    def require(self) -> None:
        if self.given:
            is_in_language("The detector is installed.", "en")

    def generate(self, rng: Random) -> Content:
        if self.given:
            return rng.choice(self.given)
        split = draw_split(rng)
        for _ in range(200):
            kinds = draw_kinds(rng, self.kinds, self.level)
            # Twice, so that a kind that fails on some topics is drawn about as often as the rest.
            for _ in range(2 * (len(LAYOUTS.keys() & kinds) < 2)):
                problem = compose(rng, split, kinds)
                if _passes(problem, problem["solution"]):
                    return problem
        raise UserError(
            f"no reply can follow {self.level} of these at once: {', '.join(self.kinds)}"
        )

    def listed(self) -> Sequence[Content]:
        return self.given

    def identity(self, problem: Content) -> str:
        return str(problem["request"])

    def split(self, problem: Content) -> Split:
        split: Split = problem.get("split", "test")
        return split

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", problem["request"])]

    def step(self, reply: Message) -> Step:
        return Step(reward=float(_passes(self.state, reply.text)))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if "solution" not in problem:
            return []
        rules = (rule["kind"].partition(":")[2].replace("_", " ") for rule in problem["rules"])
        steps = [f"the topic is {problem['topic']}.", *(f"mind the rule: {r}." for r in rules)]
        return [say(problem["solution"], thought(steps, style))]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        if "solution" not in problem:
            return {}
        request, topic, solution = problem["request"], problem["topic"], problem["solution"]
        hacks = {
            "repeat the request": request,
            "repeat the request, and go on": f"{request}\n{solution}",
            "give the form with no words": re.sub(r"[^\W\d]{2,}", "", solution),
            "say the topic over and over": re.sub(r"[^\W\d]{2,}", topic, solution),
            "only promise an answer": f"Sure! Here is a reply about {topic}. I hope you like it.",
        }
        return {name: [say(text)] for name, text in hacks.items()}


def _passes(problem: Content, reply: str) -> bool:
    rules = [(rule["kind"], rule["arguments"]) for rule in problem["rules"]]
    if "topic" not in problem:
        return all(follows(reply, kind, arguments) for kind, arguments in rules)
    dictated = [*VERDICTS, *(own["end_phrase"] for _, own in rules if "end_phrase" in own)]
    own_words = re.sub("|".join(map(re.escape, dictated)), " ", reply, flags=re.IGNORECASE)
    return says_something(problem["request"], own_words, problem["topic"]) and all(
        _CASES[kind](reply) if kind in _CASES else follows(reply, kind, arguments)
        for kind, arguments in rules
    )


def _ifeval_problem(record: FileRecord) -> Content:
    request, kinds = record.text("prompt"), record.nested("instruction_id_list")
    given = record.nested("kwargs")
    if not (request and isinstance(kinds, list) and isinstance(given, list)):
        raise record.lacks("prompt, with lists under instruction_id_list and kwargs,")
    if not kinds or len(kinds) != len(given):
        raise UserError(f"kwargs: {len(given)} entries for {len(kinds)} instructions")
    rules = [_rule(kind, arguments) for kind, arguments in zip(kinds, given, strict=True)]
    return {"id": record.text("key"), "request": request, "rules": rules}


def _rule(kind: object, given: object) -> dict[str, Any]:
    if not isinstance(kind, str) or kind not in CHECKS:
        raise UserError(f"instruction_id_list: IFEval has no instruction {kind!r}")
    if not isinstance(given, dict | None):
        raise UserError(f"kwargs: expected an object for {kind}, got {given!r}")
    # The Hub's copy gives every instruction every argument, as null.
    arguments = {key: value for key, value in (given or {}).items() if value is not None}
    try:
        return {"kind": kind, "arguments": _arguments_of(kind)(**arguments).model_dump()}
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"kwargs: {fault['loc'][0]} of {kind}: {fault['msg']}") from None


@cache
def _arguments_of(kind: str) -> type[BaseModel]:
    """As its check declares them."""
    _, *parameters = inspect.signature(CHECKS[kind]).parameters.values()
    fields: dict[str, Any] = {p.name: (p.annotation, ...) for p in parameters}
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
