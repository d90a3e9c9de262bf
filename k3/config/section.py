"""The base of every typed block of a recipe or a site, and optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict

from k3.errors import UserError


class Section(BaseModel):
    """Immutable and closed to unknown keys; a field's docstring is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


# Libraries that only some recipes need.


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
