"""An environment inside a harness: more tools, skills, memory, a managed context, sub-agents."""

import pkgutil
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import PurePosixPath
from random import Random

import yaml
from pydantic import PydanticUserError

from k3.chat.openai import message_to_openai, messages_from_openai
from k3.config.tasks import HarnessConfig, McpConfig
from k3.data.corpus import Split
from k3.data.read.files import File, list_files
from k3.encoding import decode
from k3.envs.env import (
    MAX_CALLS,
    Content,
    Env,
    Step,
    Style,
    ToolError,
    ToolResult,
    answer,
    declare,
    invoke,
)
from k3.envs.play import client_policy
from k3.errors import InfrastructureError, UserError
from k3.infer.client import LanguageModel, RequestRefused, open_language_model
from k3.records.message import Message, Tool, ToolCall
from k3.seeds import derive

NOTICE = "harness"
"""The name on the harness's own messages."""
IMAGE_CHARACTERS = 2000
REMOVED = "[removed to save room]"


def size(messages: Sequence[Message]) -> int:
    return sum(
        len(message.text)
        + len(message.thinking)
        + sum(len(str(call.arguments)) for call in message.tool_calls)
        + sum(IMAGE_CHARACTERS for part in _parts(message) if not isinstance(part, str))
        for message in messages
    )


def dropped(history: Sequence[Message], keep: int) -> list[Message]:
    """Without the thinking and the tool results of all but the last `keep` turns."""
    turns = [index for index, message in enumerate(history) if message.role == "assistant"]
    cut = turns[-keep:][0]
    old = (
        replace(m, content=REMOVED) if m.role == "tool" else replace(m, thinking="")
        for m in history[:cut]
    )
    return [message for message in (*old, *history[cut:]) if not _is_request(message)]


def summarized(history: Sequence[Message], summary: str) -> list[Message]:
    kept = [m for m in history if m.role in ("system", "user") and m.name != NOTICE]
    return [*kept, Message("user", f"Your summary of the work so far:\n{summary}", name=NOTICE)]


def _is_request(message: Message) -> bool:
    return message.name == NOTICE and bool(message.tools)


def _parts(message: Message) -> tuple[object, ...]:
    return () if isinstance(message.content, str) else message.content


LARGEST_SKILL = 2**20

Runner = Callable[[ToolCall], ToolResult]

_ASSEMBLING = threading.Lock()


@dataclass(frozen=True)
class Skill:
    description: str
    text: str


@dataclass(frozen=True)
class Assembly:
    """A harness's parts, loaded once in a process."""

    config: HarnessConfig
    tools: list[tuple[Tool, Runner]]
    skills: dict[str, Skill]
    sub_agent: LanguageModel | None


def assemble(config: HarnessConfig) -> Assembly:
    with _ASSEMBLING:
        return _assemble(config)


@cache
def _assemble(config: HarnessConfig) -> Assembly:
    tools = [*map(_function, config.tools), *(pair for s in config.mcp for pair in _served(s))]
    model = config.sub_agents and config.sub_agents.model
    skills = read_skills(config.skills) if config.skills else {}
    return Assembly(config, tools, skills, open_language_model(model) if model else None)


def _function(path: str) -> tuple[Tool, Runner]:
    try:
        function = pkgutil.resolve_name(path)
        return declare(function), partial(_guarded, function)
    except (
        ImportError,
        AttributeError,
        NameError,
        TypeError,
        ValueError,
        PydanticUserError,
    ) as error:
        raise UserError(f"the tool {path}: {str(error).splitlines()[0]}") from error


def _guarded(function: Callable[..., object], call: ToolCall) -> ToolResult:
    """A model will give a user's function arguments that its author never thought of."""
    try:
        return invoke(function, call)
    except (ConnectionError, TimeoutError) as error:
        raise InfrastructureError(f"the tool {call.name} failed: {error!r}") from error
    except (InfrastructureError, UserError):
        raise
    except Exception as error:
        return f"error: {type(error).__name__}: {error}"


@cache
def _served(config: McpConfig) -> list[tuple[Tool, Runner]]:
    from k3.envs.mcp_server import McpServer

    server = McpServer(config)
    return [(tool, server.call) for tool in server.tools]


def read_skills(source: str) -> dict[str, Skill]:
    """Every `SKILL.md`; where there is none, every Markdown file."""
    pages = [file for file in list_files(source) if file.name.lower().endswith(".md")]
    named = [page for page in pages if PurePosixPath(page.name).stem.lower() == "skill"]
    skills: dict[str, Skill] = {}
    for page in named or pages:
        name, skill = _skill(page)
        if skills.setdefault(name, skill) is not skill:
            raise UserError(f"{page.url}: there is another skill called {name}")
    if not skills:
        raise UserError(f"{source}: holds no Markdown file")
    return skills


def _skill(page: File) -> tuple[str, Skill]:
    if page.size > LARGEST_SKILL:
        raise UserError(f"{page.url}: a skill may have at most {LARGEST_SKILL} bytes")
    with page.open() as stream:
        raw = stream.read()
    try:
        text = decode(raw, page.url).strip()
        header = re.match(r"---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", text, re.DOTALL)
        fields = yaml.safe_load(header[1]) if header else {}
    except yaml.YAMLError as error:
        raise UserError(f"{page.url}: cannot be read: {' '.join(str(error).split())}") from None
    body, path = text[header.end() if header else 0 :].strip(), PurePosixPath(page.url)
    if not body or not isinstance(fields, dict):
        raise UserError(f"{page.url}: expected instructions, after an optional YAML header")
    name = fields.get("name") or (path.parent.name if path.stem.lower() == "skill" else path.stem)
    description = fields.get("description") or body.splitlines()[0].lstrip("# ")
    return str(name), Skill(" ".join(str(description).split()), body)


MEMORY_CHARACTERS = 4000
SUB_AGENT = "Another agent has given you a task. Do it, and reply with what it needs to know."
FULL = "Your context is nearly full. Call `compact` now."


class Harnessed(Env):
    """Stands between the model and an environment, whose reward it never touches.

    A problem always gets the same assembly, so the samples of a group can be compared.
    """

    def __init__(self, inner: Env, choices: Sequence[HarnessConfig]) -> None:
        self.inner, self.choices = inner, choices
        self.full_marks, self.proof_problems = inner.full_marks, inner.proof_problems
        self.benchmark = inner.benchmark
        self.history: list[Message] = []
        self.parent: list[Message] = []
        """The history that waits for a sub-agent's reply."""

    def generate(self, rng: Random) -> Content:
        return self.inner.generate(rng)

    def listed(self) -> Sequence[Content]:
        return self.inner.listed()

    def identity(self, problem: Content) -> str:
        return self.inner.identity(problem)

    def describe(self, problem: Content) -> str:
        return self.inner.describe(problem)

    def split(self, problem: Content) -> Split:
        return self.inner.split(problem)

    def is_solvable(self, problem: Content) -> bool:
        return self.inner.is_solvable(problem)

    def prompt(self, problem: Content) -> list[Message]:
        return self.inner.prompt(problem)

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        # The environment's turns would teach the model to ignore the request for a summary.
        managed = self.choices[self._choice(problem)].context
        asks = managed and managed.strategy == "summarize"
        return [] if asks else self.inner.demonstrate(problem, style)

    def solve(self, problem: Content) -> list[Message]:
        return self.inner.solve(problem)

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        return self.inner.reward_hacks(problem)

    def require(self) -> None:
        self.inner.require()
        for choice in self.choices:
            _distinct([*self.inner.tools, *(tool for tool, _ in self._own(assemble(choice)))])

    def start(self, problem: Content) -> list[Message]:
        self.state = {"choice": self._choice(problem), "turns": 0, "notes": [], "delegated": None}
        return list(self._begin(list(self.inner.start(problem))).messages)

    def step(self, reply: Message) -> Step:
        step, model = self._turn(reply), self.parts.sub_agent
        if not (model and self.parent):
            return step
        while self.parent and step.messages:
            try:
                step = self._turn(client_policy(model)(self._shown(), self.tools))
            except RequestRefused:
                step = self._come_back("error: the sub-agent ran out of context")
        # The policy saw none of that, so its own history simply goes on.
        return Step((self.history[-1],)) if step.messages else step

    def snapshot(self) -> Content:
        histories = [list(map(message_to_openai, h)) for h in (self.history, self.parent)]
        return super().snapshot() | {"inner": self.inner.snapshot(), "histories": histories}

    def restore(self, snapshot: Content) -> None:
        super().restore(snapshot)
        self.inner.restore(snapshot["inner"])
        self.history, self.parent = map(messages_from_openai, snapshot["histories"])

    def close(self) -> None:
        self.inner.close()

    def load_skill(self, name: str) -> str:
        """Shows a skill's instructions."""
        if name not in self.parts.skills:
            raise ToolError("no such skill")
        return self.parts.skills[name].text

    def remember(self, note: str, forget: int | None = None) -> str:
        """Keeps a note in view when older messages are removed; `forget` is one to remove."""
        notes = [old for number, old in enumerate(self.state["notes"], 1) if number != forget]
        if sum(map(len, [*notes, note])) > MEMORY_CHARACTERS:
            raise ToolError(f"the notes may have {MEMORY_CHARACTERS} characters in all")
        self.state["notes"] = [*notes, note]
        return f"kept as note {len(notes) + 1}"

    def delegate(self, task: str) -> str:
        """Gives a task to a sub-agent, which has your other tools and sees only this text."""
        self.state["delegated"] = {"task": task, "turns": 0, "size": self.state["size"]}
        return ""

    def compact(self, summary: str) -> str:
        """Replaces your past turns and their results by your summary of them."""
        self.state["summary"] = summary
        return ""

    @property
    def parts(self) -> Assembly:
        return assemble(self.choices[self.state["choice"]])

    def _choice(self, problem: Content) -> int:
        return derive("harness", self.identity(problem)) % len(self.choices)

    def _own(self, parts: Assembly, asked: bool = False) -> list[tuple[Tool, Runner]]:
        offered = {
            "load_skill": parts.skills,
            "remember": parts.config.memory,
            "delegate": parts.config.sub_agents and not self.parent,
            "compact": asked,
        }
        return parts.tools + [
            (declare(getattr(Harnessed, name)), partial(invoke, getattr(self, name)))
            for name, wanted in offered.items()
            if wanted
        ]

    def _turn(self, reply: Message) -> Step:
        config, calls = self.parts.config, reply.tool_calls
        self.state["turns"] += 1
        if self.state["turns"] > config.turns or len(calls) > MAX_CALLS:
            return Step(reward=0.0)
        if self.parent and config.sub_agents:
            self.state["delegated"]["turns"] += 1
            if not calls:
                return self._come_back(reply.text)
            if self.state["delegated"]["turns"] >= config.sub_agents.turns:
                return self._come_back("error: the sub-agent ran out of turns")
        self.history.append(reply)
        step = self._dispatch(reply)
        if not step.messages:
            return step
        if step.fresh:
            return self._begin(list(step.messages))
        if self.state["delegated"] and not self.parent:
            self.parent, task = self.history, self.state["delegated"]["task"]
            return self._begin([Message("system", SUB_AGENT), Message("user", task)])
        if "summary" in self.state:
            return self._begin(summarized(self.history, self.state.pop("summary")))
        return self._go_on(step.messages)

    def _dispatch(self, reply: Message) -> Step:
        """Runs the harness's calls and the environment's, and answers in the order of calling."""
        runners = {tool.name: run for tool, run in self._own(self.parts, self.state["asked"])}
        calls = reply.tool_calls
        theirs = tuple(call for call in calls if call.name not in runners)
        if len(theirs) == len(calls):
            return self.inner.step(reply)

        def run(call: ToolCall) -> Message:
            if len(calls) > 1 and call.name in ("delegate", "compact"):
                return answer(call, f"error: {call.name} must be a turn's only call")
            return answer(call, runners[call.name](call))

        mine = {index: run(call) for index, call in enumerate(calls) if call.name in runners}
        step = self.inner.step(replace(reply, tool_calls=theirs)) if theirs else Step()
        if theirs and (step.fresh or not step.messages):
            return step
        messages = list(step.messages)
        for index, message in mine.items():
            messages.insert(index, message)
        return Step(tuple(messages))

    def _go_on(self, messages: tuple[Message, ...]) -> Step:
        self.history += messages
        if not (managed := self.parts.config.context):
            return Step(messages)
        grown = (size(self.history) - self.state["size"]) / managed.characters
        # A model that ignores the request for a summary still may not outgrow its context.
        if grown > (1 if managed.strategy == "drop" else 2):
            return self._begin(dropped(self.history, managed.keep))
        if grown > 1 and not self.state["asked"]:
            self.state["asked"] = True
            request = Message("system", FULL, name=NOTICE, tools=(declare(Harnessed.compact),))
            self.history.append(request)
            return Step((*messages, request))
        return Step(messages)

    def _come_back(self, report: str) -> Step:
        history, self.parent, delegated = self.parent, [], self.state["delegated"]
        step = self._begin([*history, answer(history[-1].tool_calls[0], report)])
        asked = any(m.name == NOTICE and m.tools for m in history)
        self.state |= {"delegated": None, "size": delegated["size"], "asked": asked}
        return step

    def _begin(self, history: list[Message]) -> Step:
        self.history = history
        self.state |= {"size": size(history), "asked": False}
        self.tools = _distinct([*self.inner.tools, *(tool for tool, _ in self._own(self.parts))])
        return Step(tuple(self._shown()), fresh=True)

    def _shown(self) -> list[Message]:
        """The history under one system prompt: the harness's, the environment's, and the notes."""
        first, skills = self.history[0], self.parts.skills.items()
        own = first.role == "system" and not first.tools
        listed = {
            "Skills, which load_skill shows:": [f"- {name}: {s.description}" for name, s in skills],
            "Your notes:": [f"{n}. {note}" for n, note in enumerate(self.state["notes"], 1)],
        }
        parts = [self.parts.config.system, first.text * own]
        parts += ["\n".join([title, *lines]) for title, lines in listed.items() if lines]
        system = "\n\n".join(filter(None, parts))
        return [Message("system", system)] * bool(system) + self.history[own:]


def _distinct(tools: list[Tool]) -> tuple[Tool, ...]:
    names = [tool.name for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two tools are called {twice[0]}")
    return tuple(tools)
