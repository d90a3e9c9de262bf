"""Reads replies in the form of a model's own template, as they arrive, whatever they are."""

import ast
import codecs
import json
import re
import warnings
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from k3.chat.openai import (
    Schema,
    json_type,
    read_arguments,
    read_json,
    read_json_at,
    schema_variants,
    tool_to_openai,
)
from k3.chat.published import TransformersTokenizer
from k3.chat.renderer import Delta, Reply
from k3.records.message import Message, Tool, ToolCall

ANY = "\0"
"""In a template's own words around a call: where it repeats the call's name or id."""
TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")

_NAME = re.compile(r"[\w.\-]+")
_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}

Found = tuple[ToolCall, int] | None
"""A call, and where it ends."""


@dataclass(frozen=True)
class JsonCall:
    """`{"name": "f", "arguments": {"x": 1}}`"""

    arguments_key: str
    name_key: str
    has_id: bool

    def read(self, text: str, at: int, tools: Sequence[Tool]) -> Found:
        fields, end = read_json_at(text, at)
        if not isinstance(fields, dict) or not isinstance(name := fields.get(self.name_key), str):
            return None
        arguments = fields.get(self.arguments_key, fields.get("arguments"))
        if isinstance(arguments, str):
            arguments = read_arguments(arguments)
        if not name or not isinstance(arguments, dict | str):
            return None
        call_id = fields.get("id")
        return ToolCall(name, arguments, call_id if isinstance(call_id, str) else None), end


@dataclass(frozen=True)
class NamedJsonCall:
    """`f[ARGS]{"x": 1}`"""

    middle: str

    def read(self, text: str, at: int, tools: Sequence[Tool]) -> Found:
        if (name := _NAME.match(text, at)) and (gap := _loose(self.middle).match(text, name.end())):
            arguments, end = read_json_at(text, gap.end())
            if isinstance(arguments, dict):
                return ToolCall(name[0], arguments), end
        return None


@dataclass(frozen=True)
class TaggedCall:
    """`f<key>x</key><value>1</value>`, where only the tool's schema may tell 1 from "1"."""

    after_name: str
    before_key: str
    before_text: str
    before_json: str
    after_value: str

    @cached_property
    def _argument(self) -> re.Pattern[str]:
        def tight(words: str) -> str:
            return "".join(re.escape(c) + "?" * c.isspace() for c in words)

        kind = f"(?:({tight(self.before_text)})|{tight(self.before_json)})"
        value = f"(.*?){tight(self.after_value)}"
        return re.compile(rf"{_loose(self.before_key).pattern}([^\n<>]+?){kind}{value}", re.DOTALL)

    def read(self, text: str, at: int, tools: Sequence[Tool]) -> Found:
        name = _NAME.match(text, at)
        if not name or not (found := _loose(self.after_name).match(text, name.end())):
            return None
        schema = next((tool.parameters for tool in tools if tool.name == name[0]), {})
        arguments, end = {}, found.end()
        while found := self._argument.match(text, end):
            (key, as_text, value), end = found.groups(), found.end()
            if self.before_text == self.before_json:
                as_text = _means_text(value, key, schema)
            arguments[key] = value if as_text else _value(value)
        return ToolCall(name[0], arguments), end


@dataclass(frozen=True)
class PythonCall:
    """`f(x=1)`, which is parsed and never run."""

    def read(self, text: str, at: int, tools: Sequence[Tool]) -> Found:
        name = _NAME.match(text, at)
        if not name or not text.startswith("(", name.end()):
            return None
        depth = 0
        for part in _STRINGS_AND_BRACKETS.finditer(text, name.end()):
            depth += (part[0] == "(") - (part[0] == ")")
            if not depth:
                arguments = _keywords(text[name.end() : part.end()])
                return None if arguments is None else (ToolCall(name[0], arguments), part.end())
        return None


_STRINGS_AND_BRACKETS = re.compile(r"""[()]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.DOTALL)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _keywords(source: str) -> dict[str, Any] | None:
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        call = _JsonConstants().visit(ast.parse(f"f{source}", mode="eval")).body
        if not call.args and all(keyword.arg for keyword in call.keywords):
            given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            return dict(read_json(json.dumps(given)))
    return None


def _means_text(written: str, key: str, schema: Schema) -> bool:
    try:
        kinds = {kind for kind, _ in schema_variants(schema["properties"][key], schema)}
    except (LookupError, TypeError, AttributeError, RecursionError):  # It is no schema of this.
        return False
    return "string" in kinds and json_type(_value(written)) not in kinds - {"string"}


def _value(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError:
        return _PYTHON_CONSTANTS.get(text, text)


@cache
def _loose(words: str) -> re.Pattern[str]:
    """Matches `words`, however they are spaced."""
    parts = [re.escape(part).replace(ANY, _NAME.pattern) for part in words.split()]
    return re.compile(r"\s*+".join(["", *parts, ""]))


@dataclass(frozen=True)
class CallForm:
    """Calls are written `first`, a call, `between`, a call, …, `last`."""

    first: str
    call: JsonCall | NamedJsonCall | TaggedCall | PythonCall
    between: str | None
    """None if a reply holds one call at most."""
    last: str

    @cached_property
    def tag(self) -> str:
        """What announces calls in the middle of a reply, if anything does."""
        return found[0] if (found := TAG.match(self.first.lstrip())) else ""

    @cached_property
    def bare_start(self) -> str:
        """Without a tag, a reply is a call if it starts like one and reads as one."""
        if self.tag:
            return ""
        return self.first.strip() or ("{" if isinstance(self.call, JsonCall) else "")

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str | None]:
        """The calls that start `text`, and what else it holds: None if it is just calls."""
        calls, end, gap = list[ToolCall](), 0, _loose(self.first).match(text)
        while gap and (found := self.call.read(text, gap.end(), tools)):
            call, end = found
            calls.append(call)
            gap = None if self.between is None else _loose(self.between).match(text, end)
        if calls and (closed := _loose(self.last).match(text, end)):
            return calls, text[closed.end() :] or None
        return calls, text[end:]


@dataclass(frozen=True)
class ReplyForm:
    """A reply is `opener` thinking `closer`, `lead` content `trail`, calls: each optional."""

    in_thinking: bool = False
    """The prompt has opened the thinking."""
    opener: str = ""
    closer: str = ""
    lead: str = ""
    trail: str = ""
    calls: CallForm | None = None

    @cached_property
    def words(self) -> str:
        return repr(self)


class _Reader:
    """What the two parsers share: tokens to text up to a stop, and the deltas of what is read."""

    def __init__(self, tokenizer: TransformersTokenizer, stops: Collection[int]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._stopped = self._faulty = self._closed = False
        self._thinking_tokens = 0

    def feed(self, tokens: Iterable[int], final: bool = False) -> Delta:
        thinking, content, calls = len(self._thinking), len(self._content), len(self._calls)
        for token in tokens:
            if self._stopped or self._closed:
                self._faulty = True
            else:
                self._stopped = token in self._stops
                self._take(token)
        if not self._closed:
            self._closed = final or self._stopped
            self._advance(self._closed)
        return Delta(
            "".join(self._thinking[thinking:]),
            "".join(self._content[content:]),
            tuple(self._calls[calls:]),
        )

    def reply(self) -> Reply:
        message = Message(
            "assistant", "".join(self._content), "".join(self._thinking), tuple(self._calls)
        )
        return Reply(message, self._stopped and not self._faulty, self._thinking_tokens)

    def _text(self, token: int) -> str:
        known = 0 <= token < self._tokenizer.vocab_size
        return self._utf8.decode(self._tokenizer.token_bytes[token] if known else b"")

    def _take(self, token: int) -> None:
        raise NotImplementedError

    def _advance(self, last: bool) -> None:
        raise NotImplementedError


class FormParser(_Reader):
    def __init__(
        self,
        tokenizer: TransformersTokenizer,
        stops: Collection[int],
        form: ReplyForm,
        tools: Sequence[Tool],
    ) -> None:
        super().__init__(tokenizer, stops)
        self._form, self._tools = form, tools
        self._state: Literal["start", "thinking", "lead", "content", "calls"]
        self._state = "thinking" if form.in_thinking else "start"
        self._unread = ""
        self._ends = [0]
        """Where each token ends in the reply's text."""
        self._strays: list[int] = []

    def _take(self, token: int) -> None:
        markup = self._tokenizer.markup
        if self._stopped:
            text = ""
        elif self._tokenizer.is_special(token) and markup.get(token, "\0") not in self._form.words:
            text = ""
            self._strays.append(len(self._ends) - 1)
        else:
            text = self._text(token)
        self._unread += text
        self._ends.append(self._ends[-1] + len(text))

    def _advance(self, last: bool) -> None:
        if self._state == "start":
            self._start(last)
        if self._state == "thinking":
            self._think(last)
        if self._state == "lead":
            self._lead(last)
        if self._state == "content":
            self._answer(last)
        if self._state == "calls" and last:
            self._call()
        self._faulty |= last and bool(self._strays)

    def _start(self, last: bool) -> None:
        opener, text = self._form.opener, self._unread.lstrip()
        if opener and text.startswith(opener):
            self._state, self._unread = "thinking", text.removeprefix(opener)
        elif last or not opener.startswith(text):
            self._state = "lead"

    def _think(self, last: bool) -> None:
        text = self._unread if self._thinking else self._unread.lstrip()
        thought, closer, rest = text.partition(self._form.closer)
        self._thinking_tokens = len(self._ends) - 1
        if closer:
            closed_at = self._ends[-1] - len(closer + rest)
            self._thinking_tokens = bisect_right(self._ends, closed_at, hi=len(self._ends) - 1) - 1
            self._state, self._unread, thought = "lead", rest, thought.rstrip()
        elif last:
            self._faulty = True
        else:
            thought, self._unread = _hold(text, self._form.closer)
        if thought:
            self._thinking.append(thought)

    def _lead(self, last: bool) -> None:
        form, text = self._form, self._unread.lstrip()
        lead, bare = form.lead.strip(), form.calls.bare_start if form.calls else ""
        if lead and text.startswith(lead):
            self._state, self._unread = "content", text.removeprefix(lead)
        elif not last and lead.startswith(text):
            return
        elif bare and text.startswith(bare) and self._tools:
            self._state = "calls"
        elif last or not bare.startswith(text):
            thought = self._form.in_thinking or self._thinking_tokens
            self._state = "content"
            self._unread = text if thought else self._unread.removeprefix(form.lead)

    def _answer(self, last: bool) -> None:
        form, text = self._form, self._unread
        tag = form.calls.tag if form.calls else ""
        if tag and (at := text.find(tag)) >= 0:
            self._state, self._unread = "calls", text[at:]
            text = text[:at].rstrip().removesuffix(form.trail)
        elif last:
            text = text.removesuffix(form.trail)
        else:
            text, self._unread = _hold(text, tag, form.trail)
        self._content.append(text)

    def _call(self) -> None:
        assert self._form.calls
        calls, rest = self._form.calls.read(self._unread, self._tools)
        bare = not self._form.calls.tag
        self._calls += calls
        if bare and calls and self._strays == [0]:
            self._strays.clear()  # Some models announce a call by a token that no template shows.
        if rest is not None:
            self._faulty |= bool(calls) or not bare
            if self._stopped or bare:
                self._content.append(rest)


def _hold(text: str, *tags: str) -> tuple[str, str]:
    """Splits off the end of `text` that may turn out to be a tag, or the space before one."""
    sizes = (n for tag in tags for n in range(1, len(tag) + 1) if text.endswith(tag[:n]))
    safe = text[: len(text) - max(sizes, default=0)].rstrip()
    return safe, text[len(safe) :]


class DeclaredParser(_Reader):
    """For a tokenizer whose `response_template` declares how its replies are read."""

    def __init__(
        self,
        tokenizer: TransformersTokenizer,
        stops: Collection[int],
        prompt: str,
        tools: Sequence[Tool],
    ) -> None:
        super().__init__(tokenizer, stops)
        self._parser = tokenizer.original.get_response_parser(
            prefix=prompt, tools=[tool_to_openai(tool) for tool in tools]
        )
        self._thinks, self._seen, self._stop = False, 0, ""
        self._read(self._parser.initial_events)

    def _take(self, token: int) -> None:
        text = self._text(token)
        self._stop = text if self._stopped else ""
        self._seen += 1
        try:
            self._read(self._parser.feed(text))
        except Exception:  # Each kind of content has errors of its own.
            self._faulty = self._closed = True
        if self._thinks:
            self._thinking_tokens = self._seen

    def _advance(self, last: bool) -> None:
        if last:
            self._faulty |= self._thinks
            try:
                self._read(self._parser.finalize()[1])
            except Exception:
                self._faulty = True

    def _read(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            thinks = event["field"] in ("thinking", "reasoning", "reasoning_content")
            self._thinks = thinks and event["type"] != "region_close"
            if event["field"] == "tool_calls":
                closed = event.get("value", [])
                for entry in closed if isinstance(closed, list) else [closed]:
                    call = entry.get("function", entry)
                    arguments = read_arguments(json.dumps(call.get("arguments", {})))
                    self._calls.append(ToolCall(str(call["name"]), arguments))
            elif event["type"] == "region_chunk":
                parts = self._thinking if thinks else self._content
                text = event["text"].removesuffix(self._stop)
                if text := text if parts else text.lstrip():
                    parts.append(text)
