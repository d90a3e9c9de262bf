"""The base of every typed block of a recipe or a site, and optional dependencies."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict

from k3.errors import UserError


class Section(BaseModel):
    """Immutable and closed to unknown keys; a field's docstring is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def named_sections(section: type[BaseModel]) -> Any:
    """The type of what a section holds under names of the user's choice, if it holds any."""
    if root := section.model_fields.get("root"):
        return get_args(root.annotation)[1]
    extra = section.__annotations__.get("__pydantic_extra__")
    return get_args(extra)[1] if section.model_config.get("extra") == "allow" else None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among the known ones."""
    names = list(known)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"did you mean `{nearest[0]}`?"
    return f"choose from {', '.join(names)}" if names else "there is none to choose from"


class MissingExtra(UserError):
    """No record is at fault, so none may be set aside for it."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the late import of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{purpose} needs {error.name}; install k3's `{extra}` extra: pip install '.[{extra}]'"
        ) from None
