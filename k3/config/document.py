"""YAML as a tree in which every value remembers where it was written."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from pydantic import JsonValue

from k3.errors import UserError

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads `3e-4` as text, `010` as 8 and `1:30` as 90, so numbers are read here instead.
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(?P<exponent>[eE][-+]?\d+)?")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Origin:
    """A file or an option. Paths in it are relative to `folder`; a higher `layer` overrides."""

    name: str
    folder: Path
    layer: int
    line: int | None = None

    def at(self, mark: yaml.Mark | None) -> "Origin":
        return self if mark is None or self.line is None else replace(self, line=mark.line + 1)

    def error(self, cause: str) -> UserError:
        place = self.name if self.line is None else f"{self.name}:{self.line}"
        return UserError(f"{place}: {cause}")


@dataclass
class Node:
    value: "dict[str, Node] | list[Node] | str | int | float | bool | None"
    origin: Origin

    def plain(self) -> JsonValue:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def find(self, path: Iterable[str | int]) -> "Node | None":
        node = self
        for step in map(str, path):
            if isinstance(node.value, dict) and step in node.value:
                node = node.value[step]
            elif isinstance(node.value, list) and step.isdecimal() and int(step) < len(node.value):
                node = node.value[int(step)]
            else:
                return None
        return node

    def override(self, other: "Node") -> None:
        """Mappings merge key by key; a list or a scalar replaces what was there."""
        if isinstance(self.value, dict) and isinstance(other.value, dict):
            for key, child in other.value.items():
                if key in self.value:
                    self.value[key].override(child)
                else:
                    self.value[key] = child
        else:
            self.value = other.value
        self.origin = other.origin


def read(path: Path, layer: int) -> Node:
    origin = Origin(str(path), path.resolve().parent, layer)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise origin.error(f"cannot be read: {error.strerror}") from error
    encoding = next((e for mark, e in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise replace(origin, line=line).error("this is not UTF-8; save the file so") from error
    return parse(text, replace(origin, line=1))


def parse(text: str, origin: Origin) -> Node:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in cause:
            cause = "found a tab; use spaces"
        if pasted := re.search(r"^[^#\n]*\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, pasted.end()) + 1
            cause += f"; line {line} has a no-break space, as text from a web page may"
        raise origin.at(error.problem_mark).error(f"not valid YAML: {cause}") from error
    except yaml.YAMLError as error:
        raise origin.error(f"not UTF-8 text: {str(error).splitlines()[0]}") from error
    return Node(None, origin) if root is None else _convert(root, origin.at(root.start_mark), ())


def _convert(node: yaml.Node, origin: Origin, outer: tuple[yaml.Node, ...]) -> Node:
    if node in outer:
        raise origin.error("this alias contains itself")
    if node.tag.removeprefix(_TAG).startswith(("!", "python/")):
        raise origin.error(f"the tag {node.tag.replace(_TAG, '!!')} is not supported")
    outer = (*outer, node)
    if isinstance(node, yaml.MappingNode):
        return Node(_mapping(node, origin, outer), origin)
    if isinstance(node, yaml.SequenceNode):
        items = [_convert(item, origin.at(item.start_mark), outer) for item in node.value]
        return Node(items, origin)
    assert isinstance(node, yaml.ScalarNode)
    return Node(_scalar(node), origin)


def _mapping(
    node: yaml.MappingNode, origin: Origin, outer: tuple[yaml.Node, ...]
) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in node.value:
        here = origin.at(key.start_mark)
        if not isinstance(key, yaml.ScalarNode):
            raise here.error("a key must be a plain name")
        child = _convert(value, here, outer)
        if key.tag == f"{_TAG}merge":
            for source in child.value if isinstance(child.value, list) else [child]:
                if not isinstance(source.value, dict):
                    raise here.error("`<<` merges only mappings")
                merged = source.value | merged
        elif key.value in own:
            first = own[key.value].origin.line
            also = f", first on line {first}" if first else ""
            raise here.error(f"duplicate key `{key.value}`{also}")
        else:
            own[key.value] = child
    return merged | own


def _scalar(node: yaml.ScalarNode) -> str | int | float | bool | None:
    text: str = node.value
    if node.style:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if number := _NUMBER.fullmatch(text):
        value = float(text)
        return int(value) if number["exponent"] and value.is_integer() else value
    if node.tag == f"{_TAG}bool":
        return text.lower() in ("true", "yes", "on")
    return None if node.tag == f"{_TAG}null" else text
