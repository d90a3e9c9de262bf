"""Every key of a recipe and of a site, as Markdown made from their types."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from k3.config.inputs import Mark
from k3.config.load import suggest
from k3.config.recipe import Recipe
from k3.config.section import Section, named_sections
from k3.config.site import Site
from k3.config.tasks import TasksConfig
from k3.errors import UserError

INTRODUCTION = """\
# Reference of keys

Every key of a recipe and of a site. `k3 keys` prints this page from the types in `k3/config`, and
`k3 keys sft.optimizer` one part of it. `N` stands for a position in a list, and `NAME` for a
name of your choice.
[Recipes and sites](recipes.md) explains `extends` and `--set`.
"""
ROOTS: dict[str, type[Section]] = {"recipe": Recipe, "site": Site}

_WORDS: dict[object, str] = {
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "text",
    NoneType: "null",
    Mark.FILES: "path or URL",
    Mark.OPTIONS: "mapping",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


@dataclass
class SectionDoc:
    """A section's type, and every place in a document that holds one."""

    section: type[Section]
    paths: list[str] = field(default_factory=list)


def reference() -> str:
    parts = [INTRODUCTION]
    for name, root in ROOTS.items():
        top, *inner = blocks(root)
        parts += [f"## A {name}\n", _table(top.section), *map(_described, inner)]
    return "\n".join(parts)


def explain(key: str) -> str:
    """The table of a section, or the row of one key."""
    roots = (root for root in ROOTS.values() if key.split(".")[0] in root.model_fields)
    section, steps = next(roots, Recipe), [s for s in key.split(".") if not s.isdigit()]
    named = False
    for depth, name in enumerate(steps, 1):
        if named and name not in section.model_fields:
            named = False
            continue
        if name not in section.model_fields:
            own = next(_sections(named_sections(section)), None)
            if own is None or get_close_matches(name, section.model_fields, cutoff=0.75):
                raise UserError(f"unknown key `{key}`; {suggest(name, section.model_fields)}")
            _, section = own
            continue
        inner = next(_sections(section.model_fields[name].annotation), None)
        if inner is None and depth < len(steps):
            raise UserError(f"unknown key `{key}`; `{name}` holds no keys of its own")
        if inner is None:
            return _table(section, [name])
        named, section = inner[0].endswith(".NAME"), inner[1]
    return _table(section)


def blocks(root: type[Section]) -> list[SectionDoc]:
    found: dict[type[Section], SectionDoc] = {}

    def visit(section: type[Section], path: str) -> None:
        is_new = section not in found
        found.setdefault(section, SectionDoc(section)).paths.append(path.removeprefix("."))
        for name, info in section.model_fields.items() if is_new else ():
            for position, inner in _sections(info.annotation):
                visit(inner, f"{path}.{name}{position}")
        for position, inner in _sections(named_sections(section), ".NAME") if is_new else ():
            visit(inner, path + position)

    visit(root, "")
    return list(found.values())


def _sections(annotation: Any, position: str = "") -> Iterator[tuple[str, type[Section]]]:
    if annotation is TasksConfig:
        annotation = dict[str, named_sections(TasksConfig)]  # type: ignore[misc]
    if get_origin(annotation) is None:
        if isinstance(annotation, type) and issubclass(annotation, Section):
            yield position, annotation
        return
    position += {tuple: ".N", dict: ".NAME"}.get(get_origin(annotation), "")
    for argument in dict.fromkeys(get_args(annotation)):
        yield from _sections(argument, position)


def _described(block: SectionDoc) -> str:
    first, *others = (f"`{path}`" for path in block.paths)
    also = f"Also {', '.join(others)}.\n\n" if others else ""
    return f"### {first}\n\n{also}{_table(block.section)}"


def _table(section: type[Section], names: Sequence[str] = ()) -> str:
    rows = [("key", "type", "default", "meaning"), ("---",) * 4]
    for name in names or section.model_fields:
        info = section.model_fields[name]
        meaning = " ".join((info.description or "").split()).replace("|", "\\|")
        rows.append((f"`{name}`", _kind(info.annotation, info.metadata), _default(info), meaning))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    value = info.get_default(call_default_factory=True)
    if isinstance(value, Section | TasksConfig):
        own = value.model_dump(mode="json", exclude_defaults=True)
        return f"`{json.dumps(own)}`" if own else ""
    return f"`{json.dumps(to_jsonable_python(value), ensure_ascii=False)}`".replace("|", "\\|")


def _kind(annotation: Any, notes: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if mark := next((n for n in notes if isinstance(n, Mark) and n in _WORDS), None):
        return _WORDS[mark]
    if origin is Annotated:
        inner = (getattr(note, "metadata", [note]) for note in arguments[1:])
        return _kind(arguments[0], [*notes, *(note for group in inner for note in group)])
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(_kind(option, notes) for option in arguments))
    if origin is Literal:
        return ", ".join(f"`{option}`" for option in arguments)
    if origin is tuple:
        length = "" if arguments[-1] is ... else f" {len(arguments)}"
        return f"list of{length} ({_kind(arguments[0])})"
    if origin is dict:
        return f"mapping from ({_kind(arguments[0])}) to ({_kind(arguments[1])})"
    if any(_sections(annotation)):
        return "section"
    bounds = (
        f"{sign} {getattr(note, name):,}"
        for note in (notes if annotation in (int, float) else ())
        for name, sign in _BOUNDS.items()
        if hasattr(note, name)
    )
    return " ".join(filter(None, (_WORDS.get(annotation, "any value"), " and ".join(bounds))))
