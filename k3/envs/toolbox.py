"""Python functions as tools: the signature is the schema, and the docstring the description."""

import asyncio
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from k3.envs.env import Content, Env, Step
from k3.records.message import Message, Picture, Tool, ToolCall

Result = str | tuple[str | Picture, ...]
F = TypeVar("F", bound=Callable[..., Any])

MAX_CALLS = 32
"""In one turn. Without it, a limit on turns would limit nothing."""


class ToolError(Exception):
    """The model's mistake. It reads the message, and the episode goes on."""


def tool(method: F) -> F:
    """Marks a method of a `ToolEnv` as one of its tools."""
    method.__dict__["is_tool"] = True
    return method


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@cache
def _arguments(function: Callable[..., Any]) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    # By alias, since a parameter may be called `json` or `copy`, which a model's field may not.
    fields: dict[str, Any] = {
        f"p{index}": (
            hints.get(name, Any),
            Field(... if p.default is p.empty else p.default, alias=name),
        )
        for index, (name, p) in enumerate(inspect.signature(function).parameters.items())
        if name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    return create_model("Arguments", __config__=config, **fields)


@cache
def declare(function: Callable[..., Any]) -> Tool:
    schema = _arguments(function).model_json_schema(schema_generator=_Untitled)
    kept: dict[str, Any] = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return Tool(function.__name__, inspect.getdoc(function) or "", kept)


def invoke(function: Callable[..., Any], call: ToolCall) -> Result:
    """Checks the arguments first. What is not text or pictures comes back as JSON."""
    model = _arguments(getattr(function, "__func__", function))
    try:
        given = model.model_validate_json(json.dumps(call.arguments))
    except ValidationError as error:
        fault = error.errors()[0]
        return f"error: {'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}"
    try:
        result = function(**{str(model.model_fields[key].alias): value for key, value in given})
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except ToolError as error:
        return f"error: {error}"
    parts = result if isinstance(result, tuple) else (result,)
    if any(isinstance(part, Picture) for part in parts):
        return parts
    return result if isinstance(result, str) else to_json(result, fallback=str).decode()


def answer(call: ToolCall, result: Result) -> Message:
    return Message("tool", result, name=call.name, tool_call_id=call.id)


class ToolEnv(Env):
    """The model calls the `@tool` methods until it replies without a call; then `finish` scores."""

    max_turns = 40
    """An episode that has not ended by then scores 0."""

    def __init_subclass__(cls) -> None:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        marked = {name: member for name, member in members if hasattr(member, "is_tool")}
        cls.tools = tuple(map(declare, marked.values()))

    def start(self, problem: Content) -> list[Message]:
        return super().start({**problem, "turns": 0})

    def step(self, reply: Message) -> Step:
        self.state["turns"] += 1
        if not reply.tool_calls:
            return self.finish(reply)
        if self.state["turns"] >= self.max_turns or len(reply.tool_calls) > MAX_CALLS:
            return Step(reward=0.0)
        return Step(tuple(answer(call, self._run(call)) for call in reply.tool_calls))

    def _run(self, call: ToolCall) -> Result:
        if all(call.name != known.name for known in self.tools):
            return f"error: there is no tool {call.name!r}"
        return invoke(getattr(self, call.name), call)

    @abstractmethod
    def finish(self, reply: Message) -> Step:
        """Scores the final state, or goes on with more messages."""
