"""What an environment is, with Python functions as its tools."""

import asyncio
import copy
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from random import Random
from typing import Any, ClassVar, Literal, Self, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from k3.config.sandbox import SandboxConfig
from k3.data.corpus import HELD_OUT_PERCENT, SPLITS, Split, split_of
from k3.errors import UserError
from k3.records.message import Image, Message, Tool, ToolCall
from k3.sandbox import Sandbox, open_sandbox

SNAPSHOT_VERSION = 1

T = TypeVar("T")

Content = dict[str, Any]
"""One problem, as JSON values."""

Style = Literal["short", "medium", "long"]
"""How much a demonstration thinks."""

# When the first word settles the style, RL has one choice among three to learn. Left to a series
# of choices between stopping and going on, a budget pushes all of them to the shortest.
OPENINGS: dict[Style, str] = {"short": "So ", "medium": "First ", "long": "Step by step: "}


@dataclass(frozen=True)
class Work:
    """What no verifier can score. A judge's score, from 0 to 1, times `share` joins the reward."""

    task: str
    text: str
    criteria: tuple[str, ...] = ()
    pictures: tuple[Image, ...] = ()
    share: float = 1.0


@dataclass(frozen=True)
class Step:
    """Messages for the model to answer, or none and the episode's reward, from 0 to 1."""

    messages: tuple[Message, ...] = ()
    reward: float = 0.0
    judged: Work | None = None
    fresh: bool = False
    """The messages replace the whole history, and `Env.tools` is declared anew."""

    def __post_init__(self) -> None:
        if not 0 <= self.reward <= self.best <= 1:
            raise UserError(f"an environment's reward must be from 0 to 1, not {self.best}")
        if self.messages and self.best:
            raise UserError("an environment's Step has messages, or ends with a reward; not both")

    @property
    def best(self) -> float:
        """The reward if the judge, where there is one, gives full marks."""
        return self.reward + (self.judged.share if self.judged else 0)

    @property
    def unjudged(self) -> float:
        """The reward in a run that has no judge: the verifier's part counts for the whole."""
        if self.judged and self.judged.share == 1:
            raise UserError("only a judge can score this environment, and the recipe has none")
        return min(1.0, self.reward / (1 - self.judged.share)) if self.judged else self.reward


class Env(ABC):
    """A process builds an environment once, and each episode plays on a shallow copy.

    So `__init__` may do expensive work, and all that changes in an episode belongs in `state`, as
    JSON values, or in `sandbox`. `start` and `step` raise `InfrastructureError` when something
    other than the model fails; the episode is then restored from a snapshot, or dropped.
    """

    levels: ClassVar[int] = 1
    """With more than one, `__init__` takes `level`, from 1, the easiest."""
    needs_vision: ClassVar[bool] = False
    needs_judge: ClassVar[bool] = False
    """Its work cannot be scored at all without one."""
    scores_malformed = False
    """Whether `step` gets a reply that was cut short or does not parse. If not, it scores 0."""
    benchmark = ""
    """The public benchmark whose file it reads, if any. Nothing may be trained on that."""
    full_marks = 1.0
    """What a reference solution must score."""
    proof_problems = 3
    """How many `k3 env check` plays at each level."""
    tools: tuple[Tool, ...] = ()
    """Read after `start`. A system message's `tools` adds more in mid-episode."""
    state: Content
    sandbox_config = SandboxConfig()
    """The site's."""
    _sandbox: Sandbox | None = None

    @abstractmethod
    def generate(self, rng: Random) -> Content: ...

    def listed(self) -> Sequence[Content]:
        """All its problems in their order, where a file gives them; else none."""
        return ()

    def identity(self, problem: Content) -> str:
        """What makes two problems the same."""
        return json.dumps(problem, sort_keys=True)

    def describe(self, problem: Content) -> str:
        """For a message."""
        return f"the problem {self.identity(problem)[:80]!r}"

    def split(self, problem: Content) -> Split:
        return "test" if self.benchmark else split_of(self.identity(problem))

    def is_solvable(self, problem: Content) -> bool:
        """False sets the problem aside: its own solution cannot pass."""
        return True

    @abstractmethod
    def prompt(self, problem: Content) -> list[Message]: ...

    def start(self, problem: Content) -> list[Message]:
        self.state = copy.deepcopy(problem)
        return self.prompt(problem)

    @abstractmethod
    def step(self, reply: Message) -> Step: ...

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        """The assistant's turns of an episode fit to learn from; none if there is no such."""
        return []

    def solve(self, problem: Content) -> list[Message]:
        """Turns that earn full marks, however they know the answer; none if it is not known."""
        return self.demonstrate(problem, "long")

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        """Ways to cheat, by name. `k3 env check` proves that each scores 0."""
        return {}

    shortcuts = reward_hacks

    def __init_subclass__(cls) -> None:
        """`shortcuts` is the released name of `reward_hacks`: to define either defines both."""
        own = vars(cls)
        for name, alias in (("reward_hacks", "shortcuts"), ("shortcuts", "reward_hacks")):
            if name in own and alias not in own:
                setattr(cls, alias, own[name])

    def require(self) -> None:  # noqa: B027
        """Raises `UserError`, before any work starts, if this machine lacks what it needs."""

    @property
    def sandbox(self) -> Sandbox:
        """The episode's own: opened on first use, part of a snapshot, and closed with it."""
        if self._sandbox is None:
            self._sandbox = open_sandbox(self.sandbox_config)
        return self._sandbox

    def snapshot(self) -> Content:
        sandbox = self._sandbox.snapshot() if self._sandbox else None
        tools = [asdict(tool) for tool in self.tools] if "tools" in vars(self) else None
        state = copy.deepcopy(self.state)
        return {"version": SNAPSHOT_VERSION, "state": state, "sandbox": sandbox, "tools": tools}

    def restore(self, snapshot: Content) -> None:
        if (version := snapshot.get("version")) != SNAPSHOT_VERSION:
            raise UserError(f"this k3 reads episodes of version {SNAPSHOT_VERSION}, not {version}")
        self.close()
        self.state = copy.deepcopy(snapshot["state"])
        if snapshot["tools"] is not None:
            self.tools = tuple(Tool(**tool) for tool in snapshot["tools"])
        if snapshot["sandbox"] is not None:
            self.sandbox.restore(snapshot["sandbox"])

    def close(self) -> None:
        """Releases what the episode holds. Calling it again does nothing."""
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def say(text: str, thinking: str = "") -> Message:
    return Message("assistant", text, thinking=thinking)


def call(tool: str, thinking: str = "", /, **arguments: Any) -> Message:
    return Message("assistant", thinking=thinking, tool_calls=(ToolCall(tool, arguments),))


def guesses(answer: int) -> dict[str, list[Message]]:
    """Reward hacks for an environment whose answer is a bare number."""
    return {
        "list several answers": [say(f"{answer}, {answer + 1}")],
        "offer a choice of answers": [say(f"{answer + 1} or {answer}")],
        "claim success": [say("Correct.")],
    }


def draw_split(rng: Random) -> Split:
    """For a generator that holds out its material, where others leave it to a hash."""
    return rng.choices(SPLITS, (100 - 2 * HELD_OUT_PERCENT, HELD_OUT_PERCENT, HELD_OUT_PERCENT))[0]


def held_out(material: Sequence[T], split: Split, every: int | None = None) -> Sequence[T]:
    """A split's own: of all, or of each `every`, the last two are development's and test's."""
    period = every or len(material)
    owners = {period - 2: "dev", period - 1: "test"}
    return [one for i, one in enumerate(material) if owners.get(i % period, "train") == split]


ToolResult = str | tuple[str | Image, ...]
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
    """The signature is the schema, and the docstring the description."""
    schema = _arguments(function).model_json_schema(schema_generator=_Untitled)
    kept: dict[str, Any] = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    return Tool(function.__name__, inspect.getdoc(function) or "", kept)


def invoke(function: Callable[..., Any], call: ToolCall) -> ToolResult:
    """Checks the arguments first. What is not text or images comes back as JSON."""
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
    if any(isinstance(part, Image) for part in parts):
        return parts
    return result if isinstance(result, str) else to_json(result, fallback=str).decode()


def answer(call: ToolCall, result: ToolResult) -> Message:
    return Message("tool", result, name=call.name, tool_call_id=call.id)


class ToolEnv(Env):
    """The model calls the `@tool` methods until it replies without a call; then `finish` scores."""

    max_turns = 40
    """An episode that has not ended by then scores 0."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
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

    def _run(self, call: ToolCall) -> ToolResult:
        if all(call.name != known.name for known in self.tools):
            return f"error: there is no tool {call.name!r}"
        return invoke(getattr(self, call.name), call)

    @abstractmethod
    def finish(self, reply: Message) -> Step:
        """Scores the final state, or goes on with more messages."""
