"""What a stage is handed, besides its slice of the recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from k3.config.compute import Compute
from k3.records.manifest import Manifest
from k3.records.saved import Corrupt as Corrupt
from k3.records.saved import Saved as Saved
from k3.stages.stop import Stopped as Stopped

Metrics = dict[str, float]
Table = Sequence[Mapping[str, JsonValue]]


class Checkpoints(Protocol):
    """A stage's unfinished work, which outlives the process."""

    def put(self, name: str, write: Callable[[Path], None]) -> dict[str, str]:
        """Any rank: `write` fills an empty folder with its part. Returns the files' digests."""

    def commit(self, name: str, files: Mapping[str, str]) -> None:
        """One rank, after every `put`: the checkpoint counts, and only the one before it stays."""

    def saved(self) -> list[Saved]:
        """The checkpoints that count, newest first."""

    def fetch(self, saved: Saved, file: str) -> Path:
        """A local copy of one file. Raises `Corrupt` unless it has its digest."""

    def drop(self, saved: Saved) -> None:
        """One rank: a corrupt checkpoint no longer counts."""


@dataclass(frozen=True)
class Job:
    name: str
    seed: int
    parents: Mapping[str, Path]
    """Local folders of the parent artifacts, by role."""
    out: Path
    """An empty local folder, which becomes the artifact."""
    compute: Compute
    checkpoints: Checkpoints
    report: Callable[[int, int, Metrics], None]
    """`report(step, steps, metrics)` moves the progress bar and extends the metric curves."""
    ancestry: tuple[Manifest, ...] = ()
    """The manifests of all ancestors, parents before their children."""
    attach: Callable[[str, str | Table], None] = lambda name, content: None
    """`attach(name, content)` shows a file with the stage's MLflow run, outside the artifact.

    Text is shown as its name's suffix says (`.txt`, `.md`, `.html`), and rows as a table (`.json`).
    """
    stopping: Callable[[], bool] = lambda: False
    """True after SIGTERM: the stage should save a checkpoint and raise `Stopped`."""
