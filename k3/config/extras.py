"""Libraries that only some recipes need."""

from collections.abc import Iterator
from contextlib import contextmanager

from k3.errors import UserError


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
