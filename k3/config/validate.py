"""Checks a document against its section, and words the first fault for its author."""

import json
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from k3.config.document import Node
from k3.config.section import Section
from k3.errors import UserError

S = TypeVar("S", bound=Section)
Location = Sequence[str | int]

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def validate(root: Node, section: type[S]) -> S:
    try:
        # Strict JSON mode takes a list for a tuple and 1 for 1.0, but not true for 1 or "1" for 1.
        return section.model_validate_json(json.dumps(root.plain()), strict=True)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise _explain(fault, root, section) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among the known ones."""
    names = list(known)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(names)}"


def _explain(fault: ErrorDetails, root: Node, section: type[Section]) -> UserError:
    location = [step for step in fault["loc"] if step != "[key]"]
    written = (root.find(location[:end]) for end in range(len(location), 0, -1))
    node = next(filter(None, written), root)
    key, kind = _dotted(location), fault["type"]
    if kind == "extra_forbidden":
        known = _annotation(section, location[:-1]).model_fields
        return node.origin.error(f"unknown key `{key}`; {suggest(str(location[-1]), known)}")
    if kind == "missing" and isinstance(location[-1], int):
        items = len(get_args(_annotation(section, location[:-1])))
        return node.origin.error(f"`{_dotted(location[:-1])}` must be a list of {items} items")
    if kind == "missing":
        return node.origin.error(f"`{key}` is missing")
    if kind == "value_error":
        cause = str(fault["ctx"]["error"])
        # A rule over several keys points at the one among them that was overridden last.
        named = filter(None, (node.find(word.split(".")) for word in re.findall(r"[\w.]+", cause)))
        culprit = max(named, key=lambda candidate: candidate.origin.layer, default=node)
        return culprit.origin.error(f"in `{key}`, {cause}" if key else cause)
    if "[key]" in fault["loc"]:
        return node.origin.error(f"unknown key `{key}`; choose from {fault['ctx']['expected']}")
    # Pydantic's own messages read "Input should ...", "Tuple should ..." and so on.
    rule = f"should be {_EXPECTED[kind]}" if kind in _EXPECTED else fault["msg"].split(" ", 1)[1]
    if kind in ("too_long", "too_short"):
        return node.origin.error(f"`{key}` {rule.replace(' after validation', '')}")
    return node.origin.error(f"`{key}` {rule}, not {_describe(node)}")


def _dotted(location: Location) -> str:
    return ".".join(map(str, location))


def _describe(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "a mapping" if isinstance(node.value, dict) else "a list"
    shown = json.dumps(node.value, ensure_ascii=False)
    return f"the text {shown}" if isinstance(node.value, str) else shown


def _annotation(section: type[Section], location: Location) -> Any:
    kind: Any = section
    for step in location:
        kind = get_args(kind)[0] if isinstance(step, int) else kind.model_fields[step].annotation
        if get_origin(kind) in (Union, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
    return kind
