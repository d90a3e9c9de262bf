"""Whether calls are the expected ones, by the rules of BFCL's AST match for Python.

Each argument has a list of accepted values, in which an empty text means that it may be left out.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from k3.records.message import Tool, ToolCall

TYPES: dict[str, type] = {
    **{"string": str, "integer": int, "number": float},
    **{"boolean": bool, "array": list, "object": dict},
}

Accepted = Mapping[str, Sequence[Any]]


def calls_match(calls: Sequence[ToolCall], expected: Sequence[tuple[Tool, Accepted]]) -> bool:
    """In any order. Each expected call takes the first that fits it."""
    left = list(calls)
    for tool, accepted in expected:
        place = next((i for i, call in enumerate(left) if _matches(call, tool, accepted)), None)
        if place is None:
            return False
        del left[place]
    return not left


def _matches(call: ToolCall, tool: Tool, accepted: Accepted) -> bool:
    given, schemas = call.arguments, tool.parameters.get("properties", {})
    if call.name != tool.name or not isinstance(given, dict):
        return False
    needed = {*tool.parameters.get("required", ()), *_needed(accepted)}
    return needed <= given.keys() <= schemas.keys() & accepted.keys() and all(
        _is_accepted(value, schemas[name], accepted[name]) for name, value in given.items()
    )


def _needed(accepted: Accepted) -> set[str]:
    return {name for name, values in accepted.items() if "" not in values}


def _is_accepted(value: Any, schema: Mapping[str, Any], accepted: Sequence[Any]) -> bool:
    declared = TYPES[schema["type"]]
    inner = TYPES.get(schema.get("items", {}).get("type")) if declared is list else None
    # A whole number may stand for a float, but not within a list.
    own = float if declared is float and type(value) is int else type(value)
    answers = _type_of(accepted) or declared
    if own not in (declared, answers):
        return False
    if own is list and inner and not _items_fit(value, inner, accepted):
        return False
    # Answers of another type than the declared one name a variable, and are compared as they are.
    if answers is not declared:
        return value in accepted
    if declared is dict:
        return any(_object_fits(value, one) for one in accepted)
    if declared is not list:
        return _plain(value) in map(_plain, accepted)
    lists = [list(one) for one in accepted if isinstance(one, list | str)]
    if inner is dict:
        return any(len(one) == len(value) and all(map(_object_fits, value, one)) for one in lists)
    return list(map(_plain, value)) in (list(map(_plain, one)) for one in lists)


def _type_of(accepted: Sequence[Any]) -> type | None:
    return next((type(one) for one in accepted if one != ""), None)


def _items_fit(items: list[Any], declared: type, accepted: Sequence[Any]) -> bool:
    return any(
        not isinstance(one, list) or all(type(i) in (declared, _type_of(one)) for i in items)
        for one in accepted
    )


def _object_fits(value: Any, accepted: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(accepted, dict)
        and _needed(accepted) <= value.keys() <= accepted.keys()
        and all(_plain(item) in map(_plain, accepted[key]) for key, item in value.items())
    )


def _plain(value: Any) -> Any:
    """Text is compared without case, spaces and some punctuation."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"')
