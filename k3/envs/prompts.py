"""A file of prompts with reward functions in TRL's form, as an environment."""

import copy
import inspect
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

from pydantic_core import to_jsonable_python

from k3.chat.openai import (
    message_to_openai,
    messages_from_openai,
    tool_to_openai,
    tools_from_openai,
)
from k3.config.inputs import resolve
from k3.data.corpus import HELD_OUT_PERCENT, Split, split_of
from k3.data.read.problems import PromptRecord, read_prompts
from k3.envs.env import Content, Env, Step
from k3.envs.guard import Guard, UserCodeError
from k3.envs.task import BENCHMARKS, benchmark_env
from k3.errors import UserError
from k3.records.message import Message
from k3.seeds import derive

SMALL_FILE = 100
"""Different prompts, under which a hash alone could leave a split empty or lopsided."""


@dataclass(frozen=True)
class TrainerState:
    """The part of `transformers.TrainerState` by which reward functions follow a schedule."""

    global_step: int = 0
    max_steps: int = 1


@dataclass(frozen=True)
class PromptReply:
    """A reply to one of the file's prompts."""

    problem: Content
    reply: Message
    tokens: Sequence[int] | None = None
    """None if an endpoint wrote it."""
    thinks_aloud: bool = True
    """No effort was asked for, so any thinking is the model's own text, as it is in TRL."""


@dataclass(frozen=True)
class ScoredStep(Step):
    """The end of an episode that reward functions scored. Its reward is NaN if all abstained."""

    rewards: dict[str, float | None] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    """What the functions gave to `log_metric` and `log_extra`."""

    def __post_init__(self) -> None:
        """Any value will do."""


class Prompts(Env):
    """An episode ends with its first reply. `score` then gives the rewards, a batch at a time."""

    scores_malformed = True

    def __init__(
        self,
        file: str,
        rewards: list[str],
        weights: list[float] | None = None,
        columns: dict[str, Any] | None = None,
    ) -> None:
        self.rewards = dict(zip(reward_names(rewards), rewards, strict=True))
        self.weights = dict(zip(self.rewards, weights or [1.0] * len(rewards), strict=True))
        self.given = [_problem(record) for record in read_prompts(file, columns)]
        self._places = {self.identity(p): p.pop("place") for p in reversed(self.given)}
        self.benchmark = BENCHMARKS[env].name if (env := benchmark_env(file)) else ""
        self._splits = _splits({_request(problem) for problem in self.given})

    def generate(self, rng: Random) -> Content:
        return rng.choice(self.given)

    def listed(self) -> Sequence[Content]:
        return self.given

    def identity(self, problem: Content) -> str:
        return json.dumps([problem["prompt"], problem["columns"]], sort_keys=True)

    def split(self, problem: Content) -> Split:
        return self._splits[_request(problem)]

    def describe(self, problem: Content) -> str:
        place = self._places.get(self.identity(problem), "a prompt")
        return f"{place} ({self.prompt(problem)[-1].text[:80]!r})"

    def prompt(self, problem: Content) -> list[Message]:
        return messages_from_openai(problem["messages"])

    def start(self, problem: Content) -> list[Message]:
        self.tools = tuple(tools_from_openai(problem["tools"]))
        return super().start(problem)

    def step(self, reply: Message) -> Step:
        return Step()

    def score(
        self, attempts: Sequence[PromptReply], seconds: float, state: TrainerState
    ) -> list[ScoredStep]:
        """One call of each function. The `async` ones run together, and beside the others."""
        logged: list[dict[str, Any]] = [{} for _ in attempts]
        waiting = {
            name: self._start(path, attempts, seconds, state, logged)
            for name, path in self.rewards.items()
        }
        values = {name: result() for name, result in waiting.items()}
        scores = []
        for index, own in enumerate(logged):
            rewards = {name: column[index] for name, column in values.items()}
            terms = [self.weights[name] * r for name, r in rewards.items() if r is not None]
            total = math.fsum(terms) if terms else math.nan
            scores.append(ScoredStep(reward=total, rewards=rewards, logged=own))
        return scores

    def _start(
        self,
        path: str,
        attempts: Sequence[PromptReply],
        seconds: float,
        state: TrainerState,
        logged: list[dict[str, Any]],
    ) -> Callable[[], list[float | None]]:
        subject, first = f"the reward function {path}", self.describe(attempts[0].problem)
        batch = f"a batch of {len(attempts)} that starts with {first}"
        one = f"the reply {attempts[0].reply.text[:80]!r} to {first}"
        guard = Guard(subject, batch if len(attempts) > 1 else one, seconds)
        # Found anew each time, since a notebook may have defined it again.
        function = resolve(path, "rewards")

        def narrow(error: UserCodeError) -> UserCodeError:
            """Finds the reply that it fails on, by trying each alone."""
            if len(attempts) > 1 and isinstance(error.__cause__, Exception):
                for attempt in attempts:
                    try:
                        self._start(path, [attempt], seconds, state, [{}])()
                    except UserCodeError as own:
                        return own if str(own.__cause__) == str(error.__cause__) else error
            return error

        keywords = _accepted(function, _keywords(attempts, state, logged), guard)
        try:
            returned = guard(function, **keywords)
        except UserCodeError as error:
            raise narrow(error) from error.__cause__
        pending = guard.start(function, returned) if inspect.isawaitable(returned) else None

        def result() -> list[float | None]:
            try:
                values = pending() if pending else returned
            except UserCodeError as error:
                raise narrow(error) from error.__cause__
            if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
                wanted = "a list with a number or None for each completion"
                raise guard.wrong(function, f"returned {reprlib.repr(values)}, not {wanted},")
            rewards: list[Any] = guard(list, values)
            if len(rewards) != len(attempts):
                count = f"{len(rewards)} rewards for {len(attempts)} completions"
                raise guard.wrong(function, f"returned {count}")
            for attempt, value in zip(attempts, rewards, strict=True):
                if not (value is None or _is_finite(value)):
                    own = Guard(subject, self.describe(attempt.problem), seconds)
                    wanted = "a finite number, or None to abstain"
                    raise own.wrong(function, f"gave {reprlib.repr(value)}, not {wanted},")
            return [None if value is None else float(value) for value in rewards]

        return result


def reward_names(paths: Sequence[str]) -> list[str]:
    """Each function's own name, with a number if an earlier one has it too."""
    names = [path.rpartition(":")[2] for path in paths]
    repeats = (names[:index].count(name) for index, name in enumerate(names))
    return [f"{name}-{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]


def _problem(record: PromptRecord) -> Content:
    problem: Content = {
        "place": str(record.place),
        "prompt": record.prompt,
        "messages": [message_to_openai(message) for message in record.messages],
        "tools": [tool_to_openai(tool) for tool in record.tools],
        "columns": record.columns,
    }
    # Problems are stored as JSON, so a Parquet file's date is text from the start.
    return dict(to_jsonable_python(problem, bytes_mode="base64", fallback=str))


def _request(problem: Content) -> str:
    """Rows with one prompt share a split, whatever their other columns."""
    return json.dumps(problem["messages"], sort_keys=True)


def _splits(requests: set[str]) -> dict[str, Split]:
    if len(requests) >= SMALL_FILE:
        return {request: split_of(request) for request in requests}
    ranked = sorted(requests, key=lambda request: derive("split", request))
    held = max(1, round(len(ranked) * HELD_OUT_PERCENT / 100))
    return {
        request: "test" if rank < held else "dev" if rank < 2 * held else "train"
        for rank, request in enumerate(ranked)
    }


def _keywords(
    attempts: Sequence[PromptReply], state: TrainerState, logged: list[dict[str, Any]]
) -> dict[str, Any]:
    """Those that `trl.GRPOTrainer` passes. They are copies, so no function spoils another's."""

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for own, value in zip(logged, values, strict=True):
            own[column] = to_jsonable_python(value, fallback=str)

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [float(value)] * len(logged))

    problems = [copy.deepcopy(attempt.problem) for attempt in attempts]
    keywords = {name: [p["columns"][name] for p in problems] for name in problems[0]["columns"]}
    if all(attempt.tokens is not None for attempt in attempts):
        keywords["completion_ids"] = [list(attempt.tokens or ()) for attempt in attempts]
    return keywords | {
        "prompts": [problem["prompt"] for problem in problems],
        "completions": [_completion(attempt) for attempt in attempts],
        "trainer_state": state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def _completion(attempt: PromptReply) -> str | list[dict[str, Any]]:
    reply, text = attempt.reply, attempt.reply.text
    if reply.thinking and attempt.thinks_aloud:
        text = f"<think>\n{reply.thinking}\n</think>\n{text}"
    if isinstance(attempt.problem["prompt"], str):
        return text
    message = message_to_openai(reply)
    message["content"] = text
    # As `transformers` parses them: arguments are an object, where OpenAI's API has its JSON.
    for entry, call in zip(message.get("tool_calls", ()), reply.tool_calls, strict=True):
        entry["function"]["arguments"] = copy.deepcopy(call.arguments)
    return [message]


def _accepted(
    function: Callable[..., Any], keywords: dict[str, Any], guard: Guard
) -> dict[str, Any]:
    """A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in keywords:
            raise UserError(
                guard.fault(f"takes `{name}`", function)
                + f"; it is called with lists, by the keywords {', '.join(sorted(keywords))}"
            )
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return keywords
    return {name: value for name, value in keywords.items() if name in named}


def _is_finite(value: Any) -> bool:
    """NumPy's and PyTorch's scalars count, and text that spells a number does not."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(value)
    return False
