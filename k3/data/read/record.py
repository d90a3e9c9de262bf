"""One record of a user's file, whole or broken."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from k3.chat.arguments import read_json
from k3.errors import UserError


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    """Where the record starts; in a binary file, its number."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Broken:
    place: Place
    reason: str
    """One of a few, by which records are counted."""
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.reason, self.detail)))


@dataclass(frozen=True)
class Record:
    place: Place
    fields: dict[str, Any]
    """By `plain_key`. A bare string is under `text`, and a bare list under `messages`."""

    def get(self, *keys: str) -> Any:
        return first_of(self.fields, keys)

    def text(self, *keys: str) -> str:
        """Empty if there is none. A spreadsheet's or a JSON file's number is text too."""
        value = self.get(*keys)
        if isinstance(value, str | int | float | None):
            return "" if value is None else str(value)
        key = next(key for key in keys if self.fields.get(key) is value)
        raise UserError(f"{key}: expected text, got {reprlib.repr(value)}")

    def nested(self, *keys: str) -> Any:
        """A list or an object, which a table's cell holds as JSON; other text stays text."""
        return unpacked(self.get(*keys))

    def lacks(self, wanted: str) -> UserError:
        return UserError(f"no {wanted} among the keys {reprlib.repr(list(self.fields))}")


def first_of(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """The first value that is neither missing, null nor empty text."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def unpacked(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return read_json(value)
        except ValueError:
            return value
    return value


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Where two keys differ only in spelling, the first that has a value counts."""
    plain: dict[str, Any] = {}
    for key, value in fields.items():
        if plain.get(key := plain_key(key)) in (None, ""):
            plain[key] = value
    return plain


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """`Tool Calls`, `toolCalls` and `TOOL-CALLS` are all `tool_calls`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").lower().split())
