"""The base of every typed block of a recipe or a site, and optional dependencies."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic_core import PydanticKnownError

from k3.errors import UserError

LARGEST_COUNT, LARGEST_INTEGER = 2**31 - 1, 2**63 - 1
"""The second is for seeds and bytes."""


class Section(BaseModel):
    """Immutable and closed to unknown keys; a field's docstring is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*")
    @classmethod
    def _is_not_absurd(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        limit = LARGEST_INTEGER if "seed" in name or "bytes" in name else LARGEST_COUNT
        counts = value.values() if isinstance(value, dict) and name != "options" else [value]
        if any(isinstance(count, int) and count > limit for count in counts):
            raise PydanticKnownError("less_than_equal", {"le": limit})
        return value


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
