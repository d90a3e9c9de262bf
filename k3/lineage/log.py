"""What a run or a stage has to say: curves in the store, and batched updates for MLflow.

They lie beside the artifact and not in it: timings would give equal results different digests.
"""

import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Literal, NamedTuple, Self

from pydantic import JsonValue, ValidationError

from k3.lineage.outbox import (
    EXECUTION,
    EXECUTION_URL,
    SOURCES,
    Dataset,
    Outbox,
    Point,
    Release,
    Status,
    StoredModel,
    Update,
)
from k3.lineage.sources import DataSource, environment
from k3.local import ON_CLUSTER
from k3.records.manifest import Manifest, Record
from k3.records.storage import Storage, digest

# What a run or a stage has to say. It is sent in batches, so that few steps wait for it.

FLUSH_SECONDS = 20.0


class Log:
    """As a context, it ends with the status that the block earned."""

    def __init__(self, outbox: Outbox, experiment: str, run: str, stage: str | None) -> None:
        self.outbox = outbox
        self._empty = Update(experiment=experiment, run=run, stage=stage, started=_now())
        self._next = self._empty.model_copy(deep=True)
        self._flushed = time.monotonic()
        self._step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.flush("FINISHED")
            return
        try:
            self.flush("FAILED" if isinstance(error, Exception) else "KILLED")
        except OSError as later:
            error.add_note(f"Its lineage could not be written either: {later}")

    @property
    def mlflow_run_id(self) -> str | None:
        return self.outbox.ids.get(self._empty.run, self._empty.stage)

    def describe(self, config: Mapping[str, JsonValue]) -> None:
        self._next.params |= config

    def tag(self, **tags: object) -> None:
        self._next.tags |= {name: str(value) for name, value in tags.items()}

    def descend_from(self, parents: Mapping[str, str]) -> None:
        self._next.parents |= parents

    def note_environment(self) -> None:
        here = environment()
        self.tag(version=here.k3, python=here.python, platform=here.platform)
        if here.commit:
            git = {"commit": here.commit, "dirty": str(here.dirty).lower()}
            self._next.tags |= {f"mlflow.source.git.{name}": value for name, value in git.items()}
        if here.image:
            self.tag(image=here.image)
        kind = "JOB" if ON_CLUSTER else "LOCAL"
        self._next.tags |= {"mlflow.source.name": "k3", "mlflow.source.type": kind}
        self.attach("requirements.txt", here.requirements())

    def note_execution(self, console: str | None) -> None:
        """The Flyte execution that this process belongs to, and its page in the console."""
        project, domain, name = (
            os.environ.get(f"FLYTE_INTERNAL_EXECUTION_{part}")
            for part in ("PROJECT", "DOMAIN", "ID")
        )
        if name:
            self._next.tags[EXECUTION] = f"{project}/{domain}/{name}"
        if name and console:
            page = f"projects/{project}/domains/{domain}/executions/{name}"
            self._next.tags[EXECUTION_URL] = f"{console.rstrip('/')}/{page}"

    def read_sources(self, sources: Sequence[DataSource]) -> None:
        """A dataset for each, and one table of all their files."""
        for source in sources:
            profile: dict[str, JsonValue] = {"files": len(source.files), "bytes": source.bytes}
            self._read(source.name, source.digest, source.path, "source", profile)
        if rows := [{"source": s.name, **file._asdict()} for s in sources for file in s.files]:
            self.attach(SOURCES, rows)

    def read_artifact(self, manifest: Manifest, url: str) -> None:
        profile: dict[str, JsonValue] = {"address": manifest.address, "files": len(manifest.files)}
        self._read(manifest.stage, digest(manifest.files), url, "artifact", profile)

    def _read(
        self, name: str, sha256: str, url: str, context: str, profile: dict[str, JsonValue]
    ) -> None:
        profile = profile | {"sha256": sha256}
        dataset = Dataset(name=name, digest=sha256, url=url, context=context, profile=profile)
        self._next.datasets.append(dataset)

    def record(self, metrics: Mapping[str, float], step: int) -> None:
        self._step = step
        self._next.points += self._points(metrics)
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def conclude(self, metrics: Mapping[str, float]) -> None:
        """The stage's results join the end of its curves."""
        self._next.results = self._points(metrics)

    def _points(self, metrics: Mapping[str, float]) -> list[Point]:
        now = _now()
        return [(name, float(value), now, self._step) for name, value in metrics.items()]

    def attach(self, name: str, content: str | Sequence[Mapping[str, JsonValue]]) -> None:
        if not isinstance(content, str):
            columns = list(dict.fromkeys(column for row in content for column in row))
            data = [[row.get(column) for column in columns] for row in content]
            content = json.dumps({"columns": columns, "data": data})
            self._next.tables.append(name)
        # Half a surrogate pair, which JSON input can hold, has no UTF-8.
        self._next.files[name] = content.encode(errors="replace").decode()

    def begin_making(self, address: str) -> None:
        """Call under the lease: whoever else claims to be making this artifact is dead."""
        self._next.makes = address
        self.note_environment()
        self.flush("RUNNING")

    def found(self, address: str) -> None:
        self._next.found = address

    def output_model(self, store: str, manifest: Manifest, release: Release | None = None) -> None:
        files = digest(manifest.files)
        self._next.model = StoredModel(store=store, address=manifest.address, digest=files)
        self._next.requirements = environment().requirements(runtime=True)
        self._next.release = release

    def flush(self, status: Status | None = None) -> None:
        self.outbox.send(self._next.model_copy(update={"status": status, "sent": _now()}))
        self._next = self._empty.model_copy(deep=True)
        self._flushed = time.monotonic()


def _now() -> int:
    return time.time_ns() // 10**6


# A stage's curves in the store, so that a report needs no MLflow.

FOLDER = "curves"
POINTS = 400
"""A longer stage keeps the means of this many runs of steps. MLflow has every step."""
SAVE_SECONDS = 20.0


class CurvePoint(NamedTuple):
    step: int
    """The last of those that it stands for."""
    mean: float
    steps: int


Curves = dict[str, list[CurvePoint]]


class _Stored(Record):
    version: Literal[1] = 1
    curves: Curves = {}


def read_curves(volume: Storage, key: str) -> Curves:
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

    def __init__(self, volume: Storage, key: str) -> None:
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
            curve, point = self._curves.setdefault(name, []), CurvePoint(step, float(value), 1)
            if curve and (curve[-1].step - 1) // span == (step - 1) // span:
                _, mean, count = curve.pop()
                point = CurvePoint(step, (mean * count + point.mean) / (count + 1), count + 1)
            curve.append(point)
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        if self._step is not None:
            stored = _Stored.model_construct(curves=self._curves).model_dump_json()
            self._volume.write(f"{FOLDER}/{self._key}.json", stored)
        self._saved = time.monotonic()
