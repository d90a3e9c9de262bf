"""Messages, tools and tool calls in the JSON of OpenAI's chat API, both ways."""

import base64
import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from k3.chat.images import png_bytes, read_image
from k3.chat.tokenizer import encodable
from k3.errors import UserError
from k3.records.message import Image, Message, Role, Tool, ToolCall

Schema = Mapping[str, Any]
ImageReader = Callable[[bytes], Image]

MAX_DEPTH = 64
"""Of the JSON in a call's arguments."""
JSON_TYPES = ("string", "number", "boolean", "null", "object", "array")
SCHEMA_NOTES = {"type", "title", "description", "default", "examples", "$schema"}
SCHEMA_NOTES |= {"$defs", "definitions"}
"""Beside the type, the keywords that do not narrow what a schema allows."""


def json_type(value: object) -> str:
    match value:
        case str():
            return "string"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case None:
            return "null"
        case dict():
            return "object"
    return "array"


def schema_variants(schema: Schema, root: Schema) -> Iterator[tuple[str, Schema]]:
    """A schema as alternatives of one type each, by the names that JSON's types have."""
    said = schema.keys() - SCHEMA_NOTES
    if said == {"$ref"}:
        _, section, name = [*str(schema["$ref"]).split("/", 2), "", ""][:3]
        if isinstance(target := root.get(section, {}).get(name), dict):
            yield from schema_variants(target, root)
    elif said == {"anyOf"} and "type" not in schema:
        for choice in schema["anyOf"]:
            if choice is not False:
                yield from schema_variants({} if choice is True else choice, root)
    else:
        listed = schema.get("enum", [schema["const"]] if "const" in schema else None)
        given = schema.get("type", JSON_TYPES)
        for kind in [given] if isinstance(given, str) else given:
            name = "number" if kind == "integer" else kind
            if listed is None or name in map(json_type, listed):
                yield name, {**schema, "type": kind}


def read_json(text: str) -> Any:
    """Raises only ValueError, and refuses what could not be written as JSON again (NaN, 1e999)."""
    try:
        return _storable(_DECODER.decode(text))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there and where it ends, or None and `start`."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        return _storable(value), end
    except (ValueError, RecursionError):
        return None, start


def read_arguments(text: str) -> dict[str, Any] | str:
    """The object that `text` spells, or else the text as it is."""
    try:
        arguments = read_json(text.strip() or "{}")
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text


def _storable(value: Any, depth: int = 0) -> Any:
    """JSON can spell half a character, and nest deeper than whatever walks it next can go."""
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    match value:
        case str():
            return encodable(value)
        case dict():
            return {encodable(key): _storable(item, depth + 1) for key, item in value.items()}
        case list():
            return [_storable(item, depth + 1) for item in value]
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


_T = TypeVar("_T", str, list[Any], dict[str, Any])

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_KINDS = {str: "a string", list: "a list", dict: "an object"}


def messages_from_openai(
    messages: object, place: str = "messages", read: ImageReader = read_image
) -> list[Message]:
    """An error starts with the path to the mistake, such as `messages[2].content[0].text`."""
    entries = _required(messages, list, place)
    return [_message(entry, f"{place}[{index}]", read) for index, entry in enumerate(entries)]


def tools_from_openai(tools: object, place: str = "tools") -> list[Tool]:
    entries = _optional(tools, list, place)
    return [_tool(entry, f"{place}[{index}]") for index, entry in enumerate(entries)]


def wrapped_schema(response_format: Mapping[str, Any]) -> object:
    """Clients wrap it under either key, or not at all."""
    schema = response_format.get("json_schema")
    if isinstance(schema, Mapping):
        return schema.get("schema", schema.get("json_schema", schema))
    return schema


def message_to_openai(message: Message) -> dict[str, Any]:
    content = message.content
    optional = {
        "name": message.name,
        "reasoning_content": message.thinking,
        "tool_calls": [_call_to_openai(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "tools": [tool_to_openai(tool) for tool in message.tools],
    }
    return {
        "role": message.role,
        "content": content if isinstance(content, str) else list(map(_part_to_openai, content)),
        **{key: value for key, value in optional.items() if value},
    }


def tool_to_openai(tool: Tool) -> dict[str, Any]:
    if tool.declared_as is not None:
        return tool.declared_as
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _message(entry: object, place: str, read: ImageReader) -> Message:
    fields = _required(entry, dict, place)

    def text(*keys: str) -> str:
        return next(filter(None, (_optional(fields.get(k), str, f"{place}.{k}") for k in keys)), "")

    role = _ROLES.get(text("role"))
    if role is None:
        raise _mistake(f"{place}.role", f"one of {', '.join(_ROLES)}", fields.get("role"))
    message = Message(
        role,
        _content(fields.get("content"), f"{place}.content", read),
        thinking=text("reasoning_content", "reasoning"),
        tool_calls=_calls(fields, place),
        name=(text("tool", "name") if role == "tool" else text("name")) or None,
        tool_call_id=text("tool_call_id") or None,
        tools=tuple(tools_from_openai(fields.get("tools"), f"{place}.tools")),
    )
    if role != "assistant" and (message.thinking or message.tool_calls):
        raise UserError(f"{place}: only an assistant's message holds reasoning or tool calls")
    if role != "system" and message.tools:
        raise UserError(f"{place}: only a system message declares tools")
    return message


def _content(content: object, place: str, read: ImageReader) -> str | tuple[str | Image, ...]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise _mistake(place, "a string, a list of parts or null", content)
    return tuple(_part(part, f"{place}[{index}]", read) for index, part in enumerate(content))


def _part(part: object, place: str, read: ImageReader) -> str | Image:
    fields = _required(part, dict, place)
    match kind := fields.get("type"):
        case "text":
            return _required(fields.get("text"), str, f"{place}.text")
        case "image_url" | "image":
            source, place = fields.get(kind), f"{place}.{kind}"
            url = source.get("url") if isinstance(source, dict) else source
            return _image(_required(url, str, place), place, read)
    raise _mistake(f"{place}.type", "text or image_url", kind)


def _image(url: str, place: str, read: ImageReader) -> Image:
    """A request must not be able to make this process open a file or an address."""
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise _mistake(place, "a data:…;base64, URL (nothing is fetched)", url)
    try:
        return read(base64.b64decode("".join(payload.split()), validate=True))
    except ValueError as error:
        raise UserError(f"{place}: not base64: {error}") from None
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _calls(message: dict[str, Any], place: str) -> tuple[ToolCall, ...]:
    entries = _optional(message.get("tool_calls"), list, f"{place}.tool_calls")
    if not entries and message.get("function_call") is not None:  # The API's older form.
        return (_call(message["function_call"], f"{place}.function_call"),)
    return tuple(_call(entry, f"{place}.tool_calls[{i}]") for i, entry in enumerate(entries))


def _call(entry: object, place: str) -> ToolCall:
    fields = _required(entry, dict, place)
    call_id = _optional(fields.get("id"), str, f"{place}.id") or None
    name, function, place = _function(fields, place)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        return ToolCall(name, read_arguments(arguments), call_id)
    return ToolCall(name, _optional(arguments, dict, f"{place}.arguments"), call_id)


def _tool(entry: object, place: str) -> Tool:
    fields = _required(entry, dict, place)
    name, function, place = _function(fields, place)
    description = _optional(function.get("description"), str, f"{place}.description")
    parameters = _optional(function.get("parameters"), dict, f"{place}.parameters")
    _optional(parameters.get("properties"), dict, f"{place}.parameters.properties")
    return Tool(name, description, parameters, declared_as=fields)


def _function(fields: dict[str, Any], place: str) -> tuple[str, dict[str, Any], str]:
    """The name, fields and place of a function, which may or may not be wrapped in `function`."""
    if "function" in fields:
        place = f"{place}.function"
        fields = _required(fields["function"], dict, place)
    name = fields.get("name")
    if not isinstance(name, str) or not name:
        raise _mistake(f"{place}.name", "a name", name)
    return name, fields, place


def _call_to_openai(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    entry = {"type": "function", "function": {"name": call.name, "arguments": text}}
    return entry if call.id is None else {"id": call.id, **entry}


def _part_to_openai(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = "data:image/png;base64," + base64.b64encode(png_bytes(part)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _required(value: object, kind: type[_T], place: str) -> _T:
    if not isinstance(value, kind):
        raise _mistake(place, _KINDS[kind], value)
    return value


def _optional(value: object, kind: type[_T], place: str) -> _T:
    return kind() if value is None else _required(value, kind, place)


def _mistake(place: str, expected: str, value: object) -> UserError:
    found = "nothing" if value is None else reprlib.repr(value)
    return UserError(f"{place}: expected {expected}, got {found}")
