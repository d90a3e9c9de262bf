"""A checkpoint of unfinished work, as the store lists it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Saved:
    name: str
    files: dict[str, str]
    """Each file's SHA-256."""


class Corrupt(Exception):
    """A stored file is missing, or is not what its digest says. The message names it."""
