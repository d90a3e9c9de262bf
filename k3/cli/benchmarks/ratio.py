"""A benchmark's result, and the timing of our code and its baselines in one run."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Ratio:
    name: str
    ratio: float
    target: float
    detail: str = ""
    """The measurements that were divided."""
    at_most: bool = False
    """Whether the target is a ceiling."""

    @property
    def met(self) -> bool:
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


def interleaved(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that a busy spell slows all alike.

    A first round warms up, and is not counted.
    """
    return {name: median(times[1:]) for name, times in _in_turns(works, rounds + 1).items()}


def fastest(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's best seconds, in turns: for work too long to repeat often enough for a median."""
    return {name: min(times) for name, times in _in_turns(works, rounds).items()}


def _in_turns(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    return seconds
