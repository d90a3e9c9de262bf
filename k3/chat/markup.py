"""A conversation as XTML: pieces, each of which is tokenised alone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from k3.chat.openai import json_type, read_arguments, tool_to_openai, wrapped_schema
from k3.chat.renderer import ResponseFormat
from k3.chat.tokenizer import Reserved
from k3.errors import UserError
from k3.records.message import Image, Message, Tool, ToolCall

# The bodies of option messages. The official wording is a constant of the format.

Bodies = Literal["official", "short"]

# The official body also names `medium`, but the official encoder refuses it.
EFFORTS = ("low", "high", "max")
EFFORT_ALIASES = {"minimal": "low", "medium": "high", "xhigh": "max"}
"""The other efforts of OpenAI's API."""

_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
TOOLS_BODY = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
LATE_TOOLS_BODY = (
    "## New Tools Available\n"
    "The system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_TOOL_CHOICE = "The system is invoked with `tool_choice={}`.\nYou {} in the next message."
_DUTIES = {"required": "MUST call tools", "none": "MUST NOT call any tools"}
_RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any "
    "additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


def effort_body(effort: str, bodies: Bodies) -> str:
    if effort not in EFFORTS:
        raise UserError(f"effort: expected one of {', '.join(EFFORTS)}, got {effort!r}")
    return effort if bodies == "short" else _EFFORT.format(effort)


def tools_body(tools: Sequence[Tool], bodies: Bodies, *, late: bool = False) -> str:
    if bodies == "short":
        return " ".join(
            f"{tool.name}({','.join(tool.parameters.get('properties') or ())})" for tool in tools
        )
    declarations = [tool_to_openai(tool) for tool in tools]
    return (LATE_TOOLS_BODY if late else TOOLS_BODY).format(_compact(declarations))


def tool_choice_body(choice: str | None, bodies: Bodies) -> str | None:
    if choice is None or choice == "auto":
        return None
    if not isinstance(choice, str) or choice not in _DUTIES:
        raise UserError(f"tool_choice: expected auto, required or none, got {choice!r}")
    return choice if bodies == "short" else _TOOL_CHOICE.format(choice, _DUTIES[choice])


def response_format_body(wanted: ResponseFormat | None, bodies: Bodies) -> str | None:
    request = wanted if isinstance(wanted, Mapping) else {"type": wanted}
    match kind := request.get("type"):
        case None | "text":
            return None
        case "json_object":
            return "json" if bodies == "short" else _RESPONSE_FORMAT.format(kind)
        case "json_schema":
            schema = wrapped_schema(request)
            if bodies == "short":
                return _compact(schema)
            return _RESPONSE_FORMAT.format(kind) + _SCHEMA.format(_compact(schema))
    raise UserError(f"response_format: expected text, json_object or json_schema, got {kind!r}")


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


Piece = str | Reserved | Image
"""An `Image` stands where its placeholder goes."""


class Span(NamedTuple):
    pieces: list[Piece]
    sampled: bool = False


def conversation(
    messages: Sequence[Message],
    *,
    bodies: Bodies = "official",
    tools: Sequence[Tool] = (),
    effort: str | None = "max",
    thinking: bool = True,
    prompt: bool = True,
    tool_choice: str | None = None,
    response_format: ResponseFormat | None = None,
    after: Message | None = None,
) -> Iterator[Span]:
    """`after` is an assistant's turn that is already tokens, and that `messages` answer."""
    if tools:
        yield _option("tool-declare", tools_body(tools, bodies))
    if thinking and effort is not None:
        yield _option("thinking-effort", effort_body(effort, bodies))
    yield from _turns(messages, after.tool_calls if after else (), bodies, thinking)
    # These hold for one request, and come last so that the next finds the rest in its cache.
    if body := tool_choice_body(tool_choice, bodies):
        yield _option("tool-choice", body)
    if body := response_format_body(response_format, bodies):
        yield _option("response-format", body)
    if prompt:
        yield _reply_prompt(None, thinking)


def text_pieces(messages: Sequence[Message], **settings: Any) -> list[str]:
    """All that a tokenizer would see of `conversation(messages, **settings)`."""
    spans = conversation(messages, **settings)
    return [piece for span in spans for piece in span.pieces if isinstance(piece, str) and piece]


def render_text(messages: Sequence[Message], **settings: Any) -> str:
    """`conversation(messages, **settings)` for people to read, with one placeholder an image."""
    return "".join(text for text, _ in render_spans(messages, **settings))


def render_spans(messages: Sequence[Message], **settings: Any) -> list[tuple[str, bool]]:
    """`render_text` in parts, each with whether an assistant would sample it."""
    spans = conversation(messages, **settings)
    return [("".join(map(_spelling, span.pieces)), span.sampled) for span in spans]


def image_pieces(image: Image) -> list[Piece]:
    _, height, width, _ = image.frames.shape
    label = f"image {width}x{height}"
    return [Reserved.MEDIA_BEGIN, label, Reserved.MEDIA_CONTENT, image, Reserved.MEDIA_END]


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def _turns(
    messages: Sequence[Message], calls: Sequence[ToolCall], bodies: Bodies, thinking: bool
) -> Iterator[Span]:
    answered = 0
    for place, message in enumerate(_results_in_call_order(messages, calls)):
        if message.role == "assistant":
            calls, answered = message.tool_calls, 0
            yield _reply_prompt(message.name, thinking)
            yield _reply(message, thinking)
        elif message.role == "tool":
            if not message.name and answered >= len(calls):
                raise UserError(f"messages[{place}]: this tool result has no call and no name")
            name = message.name or calls[answered].name
            answered += 1
            yield _message(_content(message), role="tool", tool=name, index=str(answered))
        else:
            if message.tools:
                yield _option("tool-declare", tools_body(message.tools, bodies, late=True))
            if message.content or not message.tools:
                yield _message(_content(message), role=message.role, name=message.name or None)


def _results_in_call_order(
    messages: Sequence[Message], calls: Sequence[ToolCall]
) -> Iterator[Message]:
    """Ids are never rendered, so a result's position is all that ties it to its call."""
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = run[-1].tool_calls
        elif role == "tool":
            ids = [call.id for call in calls]
            if all(result.tool_call_id and result.tool_call_id in ids for result in run):
                run.sort(key=lambda result: ids.index(result.tool_call_id))
                run = [replace(r, name=calls[ids.index(r.tool_call_id)].name) for r in run]
        yield from run


def _reply_prompt(name: str | None, thinking: bool) -> Span:
    header = _open("message", role="assistant", name=name or None)
    return Span(header + _open("think" if thinking else "response"))


def _reply(message: Message, thinking: bool) -> Span:
    pieces: list[Piece] = []
    if thinking:
        thought = message.thinking if message.thinking.strip() else ""
        pieces += [thought, *_close("think"), *_open("response")]
    pieces += _content(message) + _close("response")
    if message.tool_calls:
        pieces += _open("tools")
        for index, call in enumerate(message.tool_calls, 1):
            pieces += _element("call", _arguments(call), tool=call.name, index=str(index))
        pieces += _close("tools")
    return Span([*pieces, *_close("message"), Reserved.END_OF_MSG], sampled=True)


def _arguments(call: ToolCall) -> list[Piece]:
    given = call.arguments
    arguments = read_arguments(given) if isinstance(given, str) else given
    if isinstance(arguments, str):
        return _element("json", [arguments], type="object")
    pieces: list[Piece] = []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        pieces += _element("argument", [text], key=key, type=json_type(value))
    return pieces


def _content(message: Message) -> list[Piece]:
    if isinstance(message.content, str):
        return [message.content]
    pieces: list[Piece] = []
    for part in message.content:
        pieces += [part] if isinstance(part, str) else image_pieces(part)
    return pieces


def _option(kind: str, body: str) -> Span:
    return _message([body], role="system", type=kind)


def _message(body: list[Piece], **attributes: str | None) -> Span:
    return Span([*_element("message", body, **attributes), Reserved.END_OF_MSG])


def _element(tag: str, body: list[Piece], **attributes: str | None) -> list[Piece]:
    return _open(tag, **attributes) + body + _close(tag)


def _open(tag: str, **attributes: str | None) -> list[Piece]:
    pieces: list[Piece] = [Reserved.OPEN, tag]
    for key, value in attributes.items():
        if value is not None:
            pieces += [f" {key}", '="', escape(value), '"']
    return [*pieces, Reserved.SEP]


def _close(tag: str) -> list[Piece]:
    return [Reserved.CLOSE, tag, Reserved.SEP]


def _spelling(piece: Piece) -> str:
    if isinstance(piece, str):
        return piece
    return (Reserved.MEDIA_PAD if isinstance(piece, Image) else piece).spelling
