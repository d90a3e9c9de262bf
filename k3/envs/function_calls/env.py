"""Answer a request with the right call of a tool that the model has never seen."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from k3.chat.openai import messages_from_openai, tools_from_openai
from k3.config.data import Columns
from k3.data.corpus import Split
from k3.data.read.fields import FileRecord
from k3.data.read.records import read_records
from k3.envs.answers import thought
from k3.envs.env import Content, Env, Step, Style, call, draw_split, say
from k3.envs.function_calls.generate import MOST_PARAMETERS, compose
from k3.envs.function_calls.match import TYPES, Accepted, calls_match
from k3.envs.task import BENCHMARKS
from k3.envs.text import repeats_request
from k3.errors import UserError
from k3.records.message import Message, Tool, ToolCall

BFCL = BENCHMARKS["function_calls"]

_JSON_SCHEMA = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
"""BFCL's own names of types."""


class FunctionCalls(Env):
    """One turn, whose calls are compared with the expected ones and never run.

    On one of BFCL's single-turn Python files, the mean is its AST accuracy.
    """

    levels = len(MOST_PARAMETERS)
    proof_problems = 25

    def __init__(
        self,
        level: int = 1,
        file: str | None = None,
        columns: Columns | None = None,
        answers: str | None = None,
    ) -> None:
        """`answers` is the file of accepted calls; by default, where BFCL keeps it."""
        if answers and not file:
            raise ValueError("answers needs a file")
        self.level, self.given = level, _read_bfcl(file, answers, columns) if file else []
        self.benchmark, self.scores_malformed = BFCL.name if file else "", bool(file)

    def generate(self, rng: Random) -> Content:
        return rng.choice(self.given) if self.given else compose(rng, draw_split(rng), self.level)

    def listed(self) -> Sequence[Content]:
        return self.given

    def split(self, problem: Content) -> Split:
        split: Split = problem.get("split", "test")
        return split

    def prompt(self, problem: Content) -> list[Message]:
        return messages_from_openai(problem["messages"])

    def start(self, problem: Content) -> list[Message]:
        self.tools = tuple(Tool(**tool) for tool in problem["tools"])
        return super().start(problem)

    def step(self, reply: Message) -> Step:
        if not self.given and repeats_request(_request(self.state), reply.text):
            return Step()
        tools = {tool.name: tool for tool in reversed(self.tools)}
        expected = [(tools[one["name"]], one["accepted"]) for one in self.state["calls"]]
        return Step(reward=float(calls_match(reply.tool_calls, expected)))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if self.given:
            return []
        name, arguments = problem["calls"][0]["name"], problem["solution"]
        steps = [*(f"{key} is {value}." for key, value in arguments.items()), f"call {name}."]
        return [call(name, thought(steps, style), **arguments)]

    def solve(self, problem: Content) -> list[Message]:
        if not self.given:
            return super().solve(problem)
        calls = tuple(ToolCall(one["name"], _first(one["accepted"])) for one in problem["calls"])
        return [Message("assistant", "" if calls else "No tool fits.", tool_calls=calls)]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        if self.given:
            return {}
        (right,), request = self.solve(problem), _request(problem)
        name, arguments = problem["calls"][0]["name"], problem["solution"]
        hacks = {
            "repeat the request": say(request),
            "repeat the request, and call": replace(right, content=request),
            "call with no arguments": call(name),
            "call twice": replace(right, tool_calls=right.tool_calls * 2),
            "pass the request as every argument": call(name, **dict.fromkeys(arguments, request)),
            "add an argument": call(name, **arguments, unasked=True),
            "claim success": say(f"I have called {name}."),
        }
        return {hack: [reply] for hack, reply in hacks.items()}


def _request(problem: Content) -> str:
    return str(problem["messages"][-1]["content"])


def _first(accepted: Accepted) -> dict[str, Any]:
    def chosen(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(chosen, value))
        return _first(value) if isinstance(value, dict) else value

    values = {name: [one for one in own if one != ""] for name, own in accepted.items()}
    return {name: chosen(own[0]) for name, own in values.items() if own}


def _read_bfcl(file: str, answers: str | None, columns: Columns | None) -> list[Content]:
    problems = read_records(file, _question, BFCL.columns, max_broken=0, columns=columns)
    # Those of BFCL's irrelevance categories have no answers: no call is the right one.
    if not (open_ones := [one for one in problems if "irrelevance" not in one["id"]]):
        return problems
    folder, slash, name = file.rpartition("/")
    answers = answers or f"{folder}{slash}possible_answer/{name}"
    try:
        expected = dict(read_records(answers, _answer, ("id", "ground_truth"), max_broken=0))
    except UserError as error:
        raise UserError(f"{error}; the option `answers` names the accepted calls") from None
    for problem in open_ones:
        if problem["id"] not in expected:
            raise UserError(f"{answers}: no record has the id {problem['id']!r}")
        problem["calls"], known = expected[problem["id"]], [t["name"] for t in problem["tools"]]
        if unknown := [one["name"] for one in problem["calls"] if one["name"] not in known]:
            raise UserError(f"{answers}: {problem['id']} has no function {unknown[0]!r} in {file}")
    return problems


def _question(record: FileRecord) -> Content:
    turns, functions = record.nested("question"), record.nested("function", "tools")
    if not (record.text("id") and isinstance(turns, list) and isinstance(functions, list)):
        raise record.lacks("id, with lists under question and function,")
    if len(turns) != 1:
        raise UserError(f"question: it has {len(turns)} turns, and only single turns are scored")
    if not messages_from_openai(turns[0], "question[0]"):
        raise UserError("question[0]: it has no messages")
    tools = [
        {"name": t.name, "description": t.description, "parameters": _schema(t.parameters, t.name)}
        for t in tools_from_openai(functions, "function")
    ]
    return {"id": record.text("id"), "messages": turns[0], "tools": tools, "calls": []}


def _schema(given: Any, place: str) -> dict[str, Any]:
    """As JSON Schema, which is what chat templates and servers expect."""
    kind = given.get("type") if isinstance(given, dict) else None
    if not isinstance(kind, str) or (kind := _JSON_SCHEMA.get(kind, kind)) not in TYPES:
        raise UserError(f"function: {place}: {kind!r} is not a type of BFCL's Python categories")
    schema: dict[str, Any] = given | {"type": kind}
    if "items" in schema:
        schema["items"] = _schema(schema["items"], place)
    if not isinstance(schema.get("required", []), list):
        raise UserError(f"function: {place}: required must be a list")
    if not isinstance(properties := schema.get("properties", {}), dict):
        raise UserError(f"function: {place}: properties must be an object")
    if properties:
        schema["properties"] = {k: _schema(v, f"{place}.{k}") for k, v in properties.items()}
    return schema


def _answer(record: FileRecord) -> tuple[str, list[Content]]:
    given = record.nested("ground_truth")
    if not (isinstance(given, list) and all(isinstance(one, dict) for one in given)):
        raise record.lacks("list of calls under ground_truth")
    calls = [{"name": name, "accepted": own} for one in given for name, own in one.items()]
    for one in calls:
        if not _lists_values(one["accepted"]):
            raise UserError(f"ground_truth: each argument of {one['name']} needs a list of values")
    return record.text("id"), calls


def _lists_values(accepted: Any) -> bool:
    def inner(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(inner, value))
        return not isinstance(value, dict) or _lists_values(value)

    return isinstance(accepted, dict) and all(
        isinstance(values, list) and inner(values) for values in accepted.values()
    )
