"""Reading a checkpoint's JSON into a typed schema, with mistakes named."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from k3.errors import UserError

T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def parse(content: bytes, path: Path) -> dict[str, Any]:
    """Parses one JSON object, in UTF-8 or UTF-16, with or without a byte-order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path}: the key {key} appears twice")
            found[key] = value
        return found

    try:
        document = json.loads(content, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected a JSON object, found {type(document).__name__}")
    return document


def check(schema: type[T], document: object, path: Path) -> T:
    try:
        return TypeAdapter(schema).validate_python(document)
    except ValidationError as error:
        raise explain(error, path) from None


def explain(error: ValidationError, path: Path) -> UserError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return UserError(f"{path}: {place} is missing")
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "literal_error":
        cause = f"{first['input']!r} is not implemented, only {first['ctx']['expected']}"
    elif first["type"] != "value_error":
        cause = f"{cause}, not {first['input']!r:.80}"
    return UserError(f"{path}: {place}: {cause}" if place else f"{path}: {cause}")
