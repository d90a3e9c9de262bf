"""A user's files and plug-ins, as a recipe names them."""

import glob
import pkgutil
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, JsonValue

from k3.config.document import Node
from k3.errors import UserError

# How a section says that a value is a user's file, a plug-in, or of no effect on the result.

STANDARD_LIBRARY = "python-stdlib"

Location = tuple[str | int, ...]


class Mark(Enum):
    FILES = auto()
    PLUG_IN = auto()
    OPTIONS = auto()
    UNKEYED = auto()


Files = Annotated[str, Mark.FILES]
"""A file, folder, glob or fsspec URL. It is relative to its recipe, and keyed by content."""
PlugIn = Annotated[str, Mark.PLUG_IN]
"""If it reads `package.module:name`, that module's source is in the key."""
Options = Annotated[dict[str, JsonValue], Mark.OPTIONS]
"""Free-form. At any depth, the keys `file`, `files`, `folder` and those that end in `_file` and so
on hold `Files`, and every other string is a `PlugIn`."""
UNKEYED = Mark.UNKEYED
"""`Annotated[int, UNKEYED]` stays out of the key: a time-out, an address, a number of threads."""

_FILE_KEY = re.compile(r"(.*_)?(files?|folder)")
_IMPORT_PATH = re.compile(r"[A-Za-z]\w*(\.\w+)*:[\w.]+")


def marked(
    value: object, location: Location = (), mark: Mark | None = None
) -> Iterator[tuple[Location, Mark, str]]:
    """Every marked value within `value`, and the keys that lead to it."""
    if mark is Mark.UNKEYED:
        yield location, mark, ""
    elif isinstance(value, BaseModel) and not isinstance(value, Mapping):
        for name, field in type(value).model_fields.items():
            own = _mark_in((*field.metadata, field.annotation))
            yield from marked(getattr(value, name), (*location, name), own)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            names_files = mark is Mark.OPTIONS and _FILE_KEY.fullmatch(key)
            yield from marked(part, (*location, key), Mark.FILES if names_files else mark)
    elif isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from marked(part, (*location, index), mark)
    elif isinstance(value, str) and mark is Mark.FILES:
        yield location, mark, value
    elif isinstance(value, str) and mark and _IMPORT_PATH.fullmatch(value):
        yield location, Mark.PLUG_IN, value


def anchor_files(root: Node, section: BaseModel, *, must_exist: bool = True) -> None:
    """Makes each local path in the document of `section` absolute, from where it was written."""
    for location, mark, value in marked(section):
        node, key = root.find(location), ".".join(map(str, location))
        if mark is not Mark.FILES or not node or value == STANDARD_LIBRARY or "://" in value:
            continue
        if not value:
            raise node.origin.error(f"`{key}` is empty")
        if url := node.origin.remote(value):
            node.value = url
            continue
        path = node.origin.path(value).resolve()
        if must_exist and not path.exists() and not glob.has_magic(value):
            raise node.origin.error(f"`{key}`: there is no file or folder {path}")
        node.value = str(path)


def _mark_in(parts: tuple[object, ...]) -> Mark | None:
    marks = (part if isinstance(part, Mark) else _mark_in(get_args(part)) for part in parts)
    return next(filter(None, marks), None)


# A researcher's own code, named as `package.module:name`.


def _is_a_path(text: str) -> str:
    module, _, name = text.partition(":")
    parts = (*module.split("."), *name.split("."))
    if not all(part.isidentifier() and not part.startswith("_") for part in parts):
        raise ValueError(f"`{text}` is not of the form package.module:name")
    return text


ImportPath = Annotated[str, AfterValidator(_is_a_path), Mark.PLUG_IN]
"""The module's source, and that of its neighbours which it imports, is in the stage's key."""


def resolve(path: str, key: str, base: type | None = None) -> Any:
    """What a recipe's `key` names: a subclass of `base`, or without one, anything callable."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"{key}: cannot import {path}: {error}; put its module beside the recipe, or install it"
        ) from error
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}: {path} is not a subclass of {base.__module__}.{base.__name__}")
    if not callable(found):
        raise UserError(f"{key}: {path} cannot be called")
    return found


def require_plug_ins(recipe: BaseModel) -> None:
    """Before any work starts. Environments have a check of their own."""
    keys = ("attention", "mlp", "objective", "plug_in", "loss", "advantage")
    for location, mark, path in marked(recipe):
        if mark is Mark.PLUG_IN and location[-1] in keys:
            resolve(path, ".".join(map(str, location)))
