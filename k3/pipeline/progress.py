"""A stage's progress on standard error: a bar in a terminal, a line now and then elsewhere."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from k3.errors import visible

LINE_SECONDS = 15.0
SAMPLE_SECONDS = 60.0
SAMPLE_CHARACTERS = 200
SHOWN = {
    "reward": ("reward", "success"),
    "loss": ("next_token_loss", "loss"),
    "accuracy": ("accuracy",),
    "length": ("length",),
    "entropy": ("entropy",),
    "KL": ("teacher_kl", "kl", "kl_from_start"),
    "validation": ("validation_reward", "validation_loss"),
}
"""Each label shows the first of its metrics that the stage has."""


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
        self._printed, self._sampled = time.monotonic(), -math.inf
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
        if self._step == self._steps and self._figures():
            self._say_status()

    def say(self, text: str) -> None:
        self._console.print(f"{self._name:<17} {visible(text)}", soft_wrap=True)

    def show(self, sample: str) -> None:
        """On one line, and with nothing that a terminal would obey."""
        text = " ".join(sample.split())
        text = text if len(text) <= SAMPLE_CHARACTERS else text[: SAMPLE_CHARACTERS - 1] + "…"
        self._sample = visible(text)

    def update(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        # The rate counts from the first report, since a resumed stage starts in the middle.
        if self._first is None or step < self._step:
            self._first, self._rate = (step, now), None
        elif step > self._first[0]:
            self._rate = (step - self._first[0]) / max(now - self._first[1], 1e-9)
        # What is measured only now and then stays on show.
        self._step, self._steps, self._metrics = step, steps, {**self._metrics, **metrics}
        if not self._live and step != steps and now - self._printed >= LINE_SECONDS:
            self._say_status()

    def _say_status(self) -> None:
        self._printed = time.monotonic()
        self.say("  ".join(filter(None, (self._pace(), self._figures()))))
        if self._sample and self._printed - self._sampled >= SAMPLE_SECONDS:
            self._sampled = self._printed
            self.say(self._sample)

    def _pace(self) -> str:
        parts = [f"{self._step}/{self._steps}"] if self._steps else []
        if self._rate and self._step < self._steps:
            left = clock((self._steps - self._step) / self._rate)
            parts += [f"{self._rate:.2f} steps/s", f"{left} left"]
        return "  ".join(parts)

    def _figures(self) -> str:
        metrics = self._metrics
        known = {
            label: [metrics[n] for n in names if n in metrics] for label, names in SHOWN.items()
        }
        if known["reward"]:
            # A policy's loss says nothing of how well it does.
            del known["loss"]
        return "  ".join(f"{label} {values[0]:.3g}" for label, values in known.items() if values)

    def _bar(self) -> Group:
        bar = ProgressBar(self._steps or None, self._step, width=16)
        row = Table.grid(padding=(0, 1))
        row.add_row(f"{self._name:<17}", bar, Text(self._pace(), no_wrap=True))
        lines = filter(None, (self._figures(), self._sample))
        return Group(row, *(Padding(Text(line), (0, 0, 0, 2)) for line in lines))
