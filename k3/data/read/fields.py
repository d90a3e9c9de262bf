"""What a record of a user's file is: its fields, their roles, and which of them were used.

The preview, training and the environments all read through the names here.
"""

import ast
import math
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from k3.chat.openai import read_json
from k3.chat.tokenizer import encodable
from k3.errors import UserError

# The names of each role, best first. Each list holds its role's own name, by which a recipe's
# `columns` reach it. A dot leads into an object.
TEXT = ("text", "content", "body", "document", "markdown", "code", "html")
TURNS = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user")
QUESTION = (
    *("question", "problem", "prompt", "instruction", "query", "text", "input"),
    *("ctx", "question_stem", "sentence", "goal"),
)
CONTEXT = ("context", "body", "passage", "story", "article", "paragraph", "premise")
REPLY = (
    *("output", "completion", "response", "answer", "solution"),
    *("generated_solution", "target", "targets", "assistant"),
)
CALLS = ("tool_calls", "function_call")
REASONING = (
    *("reasoning", "reasoning_content", "thinking", "thought", "rationale"),
    *("chain_of_thought", "cot", "complex_cot"),
)
CHOSEN = ("chosen", "preferred_output", "chosen_response", "chosen_messages", "response_j")
REJECTED = (
    *("rejected", "non_preferred_output", "rejected_response"),
    *("rejected_messages", "response_k"),
)
LABEL = ("label", "kto_tag", "desirable", "train", "weight")
TOOLS = ("tools", "functions")
EFFORT = ("reasoning_effort", "thinking_effort", "effort")
ANSWER = (
    *("final_answer", "expected_answer", "answers", "answer", "ground_truth"),
    *("reward_model.ground_truth", "answer_key", "correct_answer", "answer_index", "correct"),
    *("target", "label", "output", "gold", "cop"),
)
WORKING = ("solution", "rationale", "explanation", *REASONING)
CHOICES = ("choices", "options", "endings", "mc1_targets", "target_scores")
TESTS = ("test", "tests", "test_list", "test_code", "unit_tests", "assertion")
PROGRAM = ("canonical_solution", "code", "solution")

_IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|index)|unnamed:_0|__index_level_0__")
_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\]])(\s++(?=['"{\[]))?""")
_LONGEST_LITERAL = 2**20
_PASSAGE = ("title", "text", "content", "paragraph_text", "sentences", "parts")
_ABOUT_A_PASSAGE = ("type", "id", "idx", "url", "cache_control", "is_supporting")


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
class FileRecord:
    """Asking for a field marks it as used, so that those which nobody asked for can be named."""

    place: Place
    fields: dict[str, Any]
    """By `plain_key`. A bare string is under `text`, and a bare list under `messages`."""
    spelled: Mapping[str, str] = field(default_factory=dict)
    """Each key as the file writes it."""
    separator: str = ""
    """Of a text table, whose cells hold numbers, lists and objects as text."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The roles that a recipe gives, by plain key. They come before the usual names."""
    used: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    """Keys within its fields, such as a message's, that had content and no use."""
    doubts: dict[str, str] = field(default_factory=dict)
    """What the user should know of how it was read, each with the value in question."""

    @classmethod
    def of(cls, place: Place, written: Mapping[str, Any], separator: str = "") -> "FileRecord":
        return cls(place, plain_keys(written), {plain_key(k): k for k in written}, separator)

    def with_columns(self, columns: Mapping[str, str]) -> "FileRecord":
        return replace(self, columns={plain_key(key): role for key, role in columns.items()})

    def key(self, *names: str) -> str | None:
        """The first of `names` that has a value. Looking does not count as using."""
        mapped = (key for key, role in self.columns.items() if role in names)
        usual = (name for name in names if name.partition(".")[0] not in self.columns)
        return next((k for k in (*mapped, *usual) if not blank(self.value(k))), None)

    def value(self, key: str) -> Any:
        if key in self.fields or "." not in key:
            return self.fields.get(key)
        found: Any = self.fields
        for step in key.split("."):
            found = unpacked(found)
            found = plain_keys(found).get(step) if isinstance(found, dict) else None
        return found

    def get(self, *names: str) -> Any:
        """Several columns of text that were given one role are joined, in the recipe's order."""
        if (key := self.key(*names)) is None:
            return None
        keys = [k for k, role in self.columns.items() if role == self.columns.get(key)] or [key]
        values = [value for value in map(self.value, keys) if not blank(value)]
        self.used.update(part for k in keys for part in (k, k.partition(".")[0]))
        return values[0] if len(values) == 1 else "\n\n".join(as_text(v, key) for v in values)

    def text(self, *names: str) -> str:
        """Empty if there is none."""
        return as_text(self.get(*names), self.key(*names) or "")

    def optional(self, *names: str) -> str:
        """Text, if that is what is there. pandas writes `nan` for a cell that was empty."""
        if _prose(self.value(self.key(*names) or "")) is None:
            return ""
        text = _prose(self.get(*names)) or ""
        return "" if text == "nan" or (self.separator and text == "NaN") else text

    def nested(self, *names: str) -> Any:
        """A list or an object, which a table's cell holds as text; other text stays text."""
        return unpacked(self.get(*names))

    def lacks(self, wanted: str) -> UserError:
        return UserError(f"no {wanted} among the keys {reprlib.repr(list(self.fields))}")

    def holds(self, texts: Iterable[str]) -> None:
        """A field that only repeats one of `texts` loses nothing."""
        read = {text.strip() for text in texts}
        self.used.update(
            k for k, v in self.fields.items() if isinstance(v, str) and v.strip() in read
        )

    def unused(self) -> list[str]:
        """The fields with content that nobody asked for, other than identifiers."""
        keys = (k for k, v in self.fields.items() if k not in self.used and not blank(v))
        left = (key for key in (*keys, *sorted(self.skipped)) if self.columns.get(key) != "ignore")
        return [self.spelled.get(key, key) for key in left if not _IDENTIFIER.fullmatch(key)]


def blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def first_of(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if not blank(fields.get(key))), None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _prose(value: Any) -> str | None:
    """Text, or passages and content parts, a line each. None if it is other data."""
    if isinstance(value, dict):
        fields = {k: v for k, v in plain_keys(value).items() if (k, v) != ("role", "system")}
        if not fields.keys() <= {*_PASSAGE, *_ABOUT_A_PASSAGE}:
            return None
        value = [fields[key] for key in _PASSAGE if key in fields]
        # `datasets` turns a list of objects into an object of lists.
        if all(isinstance(column, list) and len(column) == len(value[0]) for column in value):
            value = list(map(list, zip(*value, strict=True)))
    if isinstance(value, list):
        lines = list(map(_prose, value))
        return None if None in lines else "\n".join(filter(None, lines))
    return None if isinstance(value, bytes) else as_text(value)


def as_text(value: Any, key: str = "a value") -> str:
    """A number is text too. A table of floats writes 42 as 42.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key}: expected text, got {reprlib.repr(value)}")
    return "" if value is None else str(value)


def truth(value: Any) -> bool | None:
    """A flag, however it was written; None if it is no flag."""
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if word in ("true", "yes", "on", "1", "1.0", "good", "chosen", "desirable"):
        return True
    no = ("false", "no", "off", "0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable")
    return False if word in no else None


def unpacked(value: Any) -> Any:
    """The list or object that a text spells, as JSON or as pandas prints it; or else the text."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    try:
        return _json_like(read_json(value)) if "\\ud" in value.lower() else read_json(value)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_LITERAL:
            return value
    # NumPy prints no commas between items, and Python would glue two such strings together.
    source = _LITERAL.sub(lambda item: item[1] + "," * bool(item[2]), value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            return _json_like(ast.literal_eval(source))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return value


def _json_like(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {encodable(key): _json_like(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_json_like(part) for part in value]
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("JSON has no such value")


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Where two keys differ only in spelling, the first that has a value counts."""
    plain: dict[str, Any] = {}
    for key, value in fields.items():
        if blank(plain.get(key := plain_key(key))):
            plain[key] = value
    return plain


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """`Tool Calls`, `toolCalls` and `TOOL-CALLS` are all `tool_calls`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").lower().split())
