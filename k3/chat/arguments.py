"""The JSON in a tool call."""

import json
import math
from typing import Any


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


def read_json(text: str) -> Any:
    """Raises only ValueError, and refuses what could not be written as JSON again (NaN, 1e999)."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_arguments(text: str) -> dict[str, Any] | str:
    """The object that `text` spells, or else the text as it is."""
    try:
        arguments = read_json(text.strip() or "{}")
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
