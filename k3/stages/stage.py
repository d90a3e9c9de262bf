"""One node of a recipe's graph."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """Runs as `k3.stages.<module>.run(job, **settings)`, which returns the stage's metrics."""

    name: str
    module: str
    parents: Mapping[str, str]
    """The parent stages' names, by role."""
    settings: Mapping[str, object]
    """The stage's slice of the recipe."""
    optional: frozenset[str] = frozenset()
    """Roles that a workflow which starts in the middle may leave out."""
