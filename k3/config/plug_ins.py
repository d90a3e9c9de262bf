"""A researcher's own code, named as `package.module:name`."""

import pkgutil
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from k3.config.inputs import Mark, marked
from k3.errors import UserError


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
            f"{key}: cannot import {path}: {error}; install it, or put its folder on PYTHONPATH"
        ) from error
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}: {path} is not a subclass of {base.__module__}.{base.__name__}")
    if not callable(found):
        raise UserError(f"{key}: {path} cannot be called")
    return found


def require_plug_ins(recipe: BaseModel) -> None:
    """Before any work starts. Environments have a check of their own."""
    for location, mark, path in marked(recipe):
        if mark is Mark.PLUG_IN and location[-1] in ("attention", "mlp", "objective", "plug_in"):
            resolve(path, ".".join(map(str, location)))
