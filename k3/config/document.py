"""YAML as a tree in which every value remembers where it was written."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import JsonValue

from k3.encoding import DAMAGE, decode
from k3.errors import UserError

if TYPE_CHECKING:
    from yaml._yaml import Mark as CMark

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads `3e-4` as text, `010` as 8 and `1:30` as 90, so numbers are read here instead.
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(?P<exponent>[eE][-+]?\d+)?")
_NO_CHARACTER = re.compile(
    r"\0|[\ud800-\udbff](?![\udc00-\udfff])|(?<![\ud800-\udbff])[\udc00-\udfff]"
)
LARGEST, VALUES, NESTING = 2**20, 100_000, 64
"""A document's characters, its values with every alias written out, and its levels."""


@dataclass(frozen=True)
class Origin:
    """A file or an option. Paths in it are relative to `folder`; a higher `layer` overrides."""

    name: str
    folder: Path
    layer: int
    line: int | None = None
    url: str | None = None
    """Takes the place of `folder` for a document that was read from a URL."""

    def remote(self, written: str) -> str | None:
        """The URL that a path written here stands for, unless it is a local one."""
        if "://" in written:
            return written
        if self.url is None or written.startswith(("/", "~")):
            return None
        scheme, _, folder = self.url.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{folder}/{written}')}"

    def at(self, mark: "yaml.Mark | CMark | None") -> "Origin":
        return self if mark is None or self.line is None else replace(self, line=mark.line + 1)

    def path(self, written: str) -> Path:
        """Where a path that was written here leads. Nothing need be there."""
        try:
            path = self.folder / Path(written).expanduser()
            path.resolve().exists()
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise self.error(f"{written[:80]!r} cannot be a path: {cause}") from None
        return path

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


def read(place: Path | str, layer: int) -> Node:
    """A file, or a URL."""
    if isinstance(place, str):
        address = place.partition("?")[0]
        # Messages show neither a password nor a signature.
        name = re.sub(r"://[^/]*@", "://", address)
        origin = Origin(name, Path(), layer, url=address.rpartition("/")[0])
        with opened(place, origin) as (files, path), files.open(path, "rb") as file:
            raw = file.read(4 * LARGEST + 8)
    else:
        origin = Origin(str(place), place.resolve().parent, layer)
        try:
            with place.open("rb") as file:
                raw = file.read(4 * LARGEST + 8)
        except OSError as error:
            raise origin.error(f"cannot be read: {error.strerror}") from error
    text = decode(raw, origin.name)
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        raise replace(origin, line=line).error("this is not UTF-8; save the file so")
    return parse(text, replace(origin, line=1))


@contextmanager
def opened(url: str, origin: Origin) -> Iterator[tuple[Any, str]]:
    """A URL's file system and its path there. Each has exceptions of its own."""
    import fsspec

    import k3.local  # noqa: F401

    try:
        yield fsspec.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        missing = isinstance(error, FileNotFoundError)
        cause = "there is no such file, or no access" if missing else str(error)
        raise origin.error(f"cannot be read: {cause.replace(url, origin.name)}") from None


def parse(text: str, origin: Origin) -> Node:
    try:
        _check_limits(text, origin)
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
    except (ValueError, OverflowError) as error:
        raise origin.error("not valid YAML: an escape names no character") from error
    return Node(None, origin) if root is None else _convert(root, origin.at(root.start_mark), ())


def _check_limits(text: str, origin: Origin) -> None:
    """On the parser's events, before any tree is built: a few aliases can stand for billions."""
    if len(text) > LARGEST:
        raise replace(origin, line=None).error("over the limit of 1 MiB for a YAML document")
    values = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # Its values, and its levels.
    opened: list[tuple[str | None, int]] = []  # Its anchor, and the values before it.
    deepest = [0]  # The level reached within each.
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(len(opened))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), level = opened.pop(), deepest.pop()
            anchored[anchor] = values - before, level - len(opened)
            deepest[-1] = max(deepest[-1], level)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchored.get(event.anchor, (1, 0))
            values, deepest[-1] = values + size, max(deepest[-1], len(opened) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            if odd := _NO_CHARACTER.search(event.value):
                raise origin.at(event.start_mark).error(f"{odd[0]!r} cannot stand in a text")
            anchored[event.anchor] = 1 + len(event.value) // 100, 0  # A long text weighs more.
            values += anchored[event.anchor][0]
        if deepest[-1] > NESTING:
            raise origin.at(event.start_mark).error(f"nested over the limit of {NESTING} levels")
        if values > VALUES:
            cause = f"over the limit of {VALUES:,} values, counting each alias in full"
            raise origin.at(event.start_mark).error(cause)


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
    if len(text) > 100:  # No number that Python would refuse to convert.
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if number := _NUMBER.fullmatch(text):
        value = float(text)
        return int(value) if number["exponent"] and value.is_integer() else value
    if node.tag == f"{_TAG}bool":
        return text.lower() in ("true", "yes", "on")
    return None if node.tag == f"{_TAG}null" else text


def leaves(value: JsonValue, path: tuple[str, ...] = ()) -> Iterator[tuple[str, JsonValue]]:
    """Named as `--set` names them."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, str(key)))
    else:
        yield ".".join(path), value
