"""A stage's curves in the store, so that a report needs no MLflow.

They lie beside the artifact and not in it: timings would give equal results different digests.
"""

import logging
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

from pydantic import ValidationError

from k3.artifacts.volume import Volume
from k3.records.manifest import Record

FOLDER = "curves"
POINTS = 400
"""A longer stage keeps the means of this many runs of steps. MLflow has every step."""
SAVE_SECONDS = 20.0


class Point(NamedTuple):
    step: int
    """The last of those that it stands for."""
    mean: float
    steps: int


Curves = dict[str, list[Point]]


class _Stored(Record):
    version: Literal[1] = 1
    curves: Curves = {}


def read_curves(volume: Volume, key: str) -> Curves:
    name = f"{FOLDER}/{key}.json"
    try:
        return _Stored.model_validate_json(volume.read(name) or "{}").curves
    except ValidationError:
        logging.getLogger(__name__).warning(
            "%s is damaged or of another version, so its curves are left out", volume.url(name)
        )
        return {}


class Recorder:
    """For the holder of the key's lease. It continues the curves of an earlier attempt."""

    def __init__(self, volume: Volume, key: str) -> None:
        self._volume, self._key = volume, key
        self._curves = read_curves(volume, key)
        self._step: int | None = None
        self._saved = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            self._save()
        except OSError:
            # A full disk must not hide the error that ended the stage.
            if kind is None:
                raise

    def add(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        if not metrics:
            return
        if self._step is None or step < self._step:
            # The steps since the last checkpoint are taken again.
            self._curves = {
                name: [point for point in curve if point.step < step]
                for name, curve in self._curves.items()
            }
        self._step, span = step, max(1, -(-steps // POINTS))
        for name, value in metrics.items():
            curve, point = self._curves.setdefault(name, []), Point(step, float(value), 1)
            if curve and (curve[-1].step - 1) // span == (step - 1) // span:
                _, mean, count = curve.pop()
                point = Point(step, (mean * count + point.mean) / (count + 1), count + 1)
            curve.append(point)
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        if self._step is not None:
            stored = _Stored.model_construct(curves=self._curves).model_dump_json()
            self._volume.write(f"{FOLDER}/{self._key}.json", stored)
        self._saved = time.monotonic()
