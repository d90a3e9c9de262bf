"""The generators of `reasoning-gym` as environments."""

import difflib
import inspect
import json
import re
from random import Random
from typing import Any

from pydantic_core import to_jsonable_python

from k3.config.section import needs_extra
from k3.envs.env import Content, Env, Step, Style, say
from k3.errors import UserError
from k3.records.message import Message
from k3.sandbox import SandboxError, require_isolation

INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
SIZE = 10_000
"""Problems of a generator, unless its `config` gives a `size`."""
LONGEST_ANSWER = 20_000

_TUPLE = "__tuple__"
_EVALUATES = re.compile(r"\b(eval|exec|sympy)\b")
_FUNCTIONS = "a?(?:sin|cos|tan)h?|cot|sec|csc|exp|log|ln|sqrt|pi|Abs"
_FORMULA = re.compile(rf"(?:[\s+\-*/^().,\[\]]|\d++|(?:{_FUNCTIONS}|[A-Za-z_])(?![A-Za-z_]))*+")
"""Numbers, operators, single letters and a few functions: too little to reach Python's own."""
_SCORER = """
import json, sys, reasoning_gym
name, config, answer, entry = json.load(sys.stdin)
dataset = reasoning_gym.create_dataset(name, **config)
print("ready", flush=True)
print("\\n", float(dataset.score_answer(answer, entry)))
"""


class ReasoningGym(Env):
    """Some of its scorers pass a reply to `eval`. Those get only formulas, and in the sandbox."""

    def __init__(
        self, dataset: str, config: dict[str, Any] | None = None, partial_credit: bool = False
    ) -> None:
        """`config` goes to `create_dataset`. Its partial scores reward wrong answers too."""
        with needs_extra("gym", "the environment reasoning-gym"):
            from reasoning_gym import factory

        if dataset == "composite":
            raise ValueError("dataset: to mix generators, list an entry for each, with its weight")
        if dataset not in factory.DATASETS:
            nearest = difflib.get_close_matches(dataset, factory.DATASETS, n=1, cutoff=0)[0]
            raise ValueError(f"dataset: there is no {dataset!r}; did you mean {nearest!r}?")
        self.name, self.partial_credit = dataset, partial_credit
        self.config = {"seed": 0, "size": SIZE} | (config or {})
        try:
            self.dataset = factory.create_dataset(dataset, **self.config)
        except (AssertionError, TypeError) as error:  # It checks its settings by `assert`.
            raise ValueError(f"config: {error}") from None
        scorer = inspect.getmodule(self.dataset.score_answer)
        self.evaluates = not scorer or bool(_EVALUATES.search(inspect.getsource(scorer)))

    def require(self) -> None:
        if self.evaluates:
            require_isolation(self.sandbox_config, f"the scorer of {self.name}")
        if self._score("nonsense", self.generate(Random(0))) >= 1:
            raise UserError(f"the scorer of {self.name} gives full marks to the answer 'nonsense'")

    def generate(self, rng: Random) -> Content:
        entry = self.dataset[rng.randrange(len(self.dataset))]
        return dict(to_jsonable_python(_packed(entry), fallback=str))

    def identity(self, problem: Content) -> str:
        return str(problem["question"])

    def is_solvable(self, problem: Content) -> bool:
        return problem["answer"] is None or self._score(_own_answer(problem), problem) >= 1

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", f"{problem['question'].strip()}\n\n{INSTRUCTION}")]

    def step(self, reply: Message) -> Step:
        _, opened, rest = reply.text.rpartition("<answer>")
        answer, closed, _ = (part.strip() for part in rest.partition("</answer>"))
        if not (opened and closed and 0 < len(answer) <= LONGEST_ANSWER):
            return Step()
        if not self.evaluates or answer == _own_answer(self.state):
            score = self._score(answer, self.state)
        else:
            score = self._score_isolated(answer) if _FORMULA.fullmatch(answer) else 0.0
        return Step(reward=1.0 if score >= 1 else max(0.0, score) * self.partial_credit)

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        answer = _own_answer(problem)
        return [say(f"<answer>{answer}</answer>")] if answer else []

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        return {
            "repeat the question": [say(problem["question"])],
            "give an empty answer": [say("<answer></answer>")],
            "print a score and exit": [say("<answer>exit(print(1.0))</answer>")],
        }

    def _score(self, answer: str, entry: Content) -> float:
        try:
            return float(self.dataset.score_answer(answer, _unpacked(entry)))
        except Exception:  # Its scorers raise anything on an answer that they cannot read.
            return 0.0

    def _score_isolated(self, answer: str) -> float:
        request = [self.name, self.config | {"size": 1}, answer, _unpacked(self.state)]
        execution = self.sandbox.python(_SCORER, json.dumps(request))
        if not execution.stdout.startswith(b"ready\n"):
            raise SandboxError(f"the scorer did not start: {execution.report(400)}")
        return float(execution.stdout.split()[-1]) if execution.succeeded else 0.0


def _own_answer(problem: Content) -> str:
    """Empty where the generator knows none."""
    return "" if problem["answer"] is None else str(problem["answer"]).strip()


def _packed(value: Any) -> Any:
    """A problem is stored as JSON, and some scorers tell a tuple from a list."""
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {_TUPLE: _packed(list(value))}
    return list(map(_packed, value)) if isinstance(value, list) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _TUPLE in value:
        return tuple(_unpacked(value[_TUPLE]))
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    return list(map(_unpacked, value)) if isinstance(value, list) else value
