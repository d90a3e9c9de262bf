"""A stage's progress on standard error: a bar in a terminal, a line now and then elsewhere."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

LINE_SECONDS = 15.0
SHOWN_METRICS = 2


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


class Progress:
    def __init__(self, name: str) -> None:
        self._name = name
        self._step = self._steps = 0
        self._sample = ""
        self._metrics: Mapping[str, float] = {}
        self._first: tuple[int, float] | None = None
        self._rate: float | None = None
        self._printed = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live = Live(console=self._console, get_renderable=self._bar, transient=True)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(f"{self._name:<18}{text}", soft_wrap=True)

    def show(self, sample: str) -> None:
        self._sample = sample

    def update(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        # The rate counts from the first report, since a resumed stage starts in the middle.
        if self._first is None or step < self._step:
            self._first, self._rate = (step, now), None
        elif step > self._first[0]:
            self._rate = (step - self._first[0]) / max(now - self._first[1], 1e-9)
        self._step, self._steps, self._metrics = step, steps, dict(metrics) or self._metrics
        if not self._live and now - self._printed >= LINE_SECONDS:
            self._printed = now
            self.say(self._status())

    def _status(self) -> str:
        parts = [f"{self._step}/{self._steps}"] if self._steps else []
        if self._rate:
            left = clock(max(self._steps - self._step, 0) / self._rate)
            parts += [f"{self._rate:.2f} steps/s", f"{left} left"]
        shown = list(self._metrics.items())[:SHOWN_METRICS]
        return "  ".join(parts + [f"{name} {value:.3g}" for name, value in shown])

    def _bar(self) -> Table:
        bar = ProgressBar(self._steps or None, self._step, width=16)
        row = Table.grid(padding=(0, 1))
        row.add_row(f"{self._name:<17}", bar, Text(self._status(), no_wrap=True))
        return row
