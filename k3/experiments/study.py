"""An experiment under way: the value that passes from one wave of trials to the next."""

from typing import Literal, Self

from k3.config.experiment import Measures, Rates
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.records.manifest import Record

Kind = Literal["sweep", "ablate", "scaling"]


class Point(Record):
    """One arm at one size."""

    arm: str
    rung: int | None = None
    recipe: Recipe
    until: str
    lr: Rates = ()
    rounded: bool = False


class Attempt(Record):
    """One trial of a point."""

    point: int
    seed: int = 0
    lr: float | None = None
    steps: int | None = None
    """Of `more-sft`."""
    pilot: bool = False
    """It only finds out what a step costs."""


class Result(Record):
    attempt: Attempt
    model: str | None = None
    """The artifact's address; None, and no metrics, if training diverged."""
    flops: float = 0.0
    metrics: dict[str, float] = {}


class Study(Record):
    id: str
    kind: Kind
    name: str
    site: Site
    site_name: str
    points: tuple[Point, ...]
    seeds: int
    seeds_from: str
    measures: Measures
    results: tuple[Result, ...] = ()

    def of(self, point: int) -> list[Result]:
        return [result for result in self.results if result.attempt.point == point]

    def holds_out(self, point: Point) -> bool:
        return point.rung is not None and point.rung == self.points[-1].rung

    def after(self, results: list[Result]) -> Self:
        return self.model_copy(update={"results": (*self.results, *results)})
