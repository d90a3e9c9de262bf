"""The bodies of option messages. The official wording is a constant of the format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from k3.chat.openai import tool_to_openai
from k3.errors import UserError
from k3.records.message import Tool

Bodies = Literal["official", "short"]
ResponseFormat = Mapping[str, Any] | str

# The official body also names `medium`, but the official encoder refuses it.
_EFFORTS = ("low", "high", "max")

_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_LATE_TOOLS = (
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
    if effort not in _EFFORTS:
        raise UserError(f"effort: expected one of {', '.join(_EFFORTS)}, got {effort!r}")
    return effort if bodies == "short" else _EFFORT.format(effort)


def tools_body(tools: Sequence[Tool], bodies: Bodies, *, late: bool = False) -> str:
    if bodies == "short":
        return " ".join(
            f"{tool.name}({','.join(tool.parameters.get('properties') or ())})" for tool in tools
        )
    declarations = [tool_to_openai(tool) for tool in tools]
    return (_LATE_TOOLS if late else _TOOLS).format(_compact(declarations))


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
            schema = request.get("json_schema")
            # Clients wrap the schema under either key, or not at all.
            if isinstance(schema, Mapping):
                schema = schema.get("schema", schema.get("json_schema", schema))
            if bodies == "short":
                return _compact(schema)
            return _RESPONSE_FORMAT.format(kind) + _SCHEMA.format(_compact(schema))
    raise UserError(f"response_format: expected text, json_object or json_schema, got {kind!r}")


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
