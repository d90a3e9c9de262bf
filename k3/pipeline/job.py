"""What a stage is handed, besides its slice of the recipe, and how it is asked to stop."""

import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Protocol

from pydantic import JsonValue

from k3.config.compute import Compute
from k3.errors import Stopped as Stopped
from k3.records.manifest import Manifest
from k3.records.storage import Corrupt as Corrupt
from k3.records.storage import Saved as Saved

_asked = threading.Event()
"""Set by SIGTERM, with which a scheduler asks for a machine back shortly before it takes it."""


class _Handler:
    def __init__(self, grace: float) -> None:
        self._overdue = grace == 0
        self.timer = threading.Timer(min(grace, threading.TIMEOUT_MAX), self._expire)
        self.timer.daemon = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        first = not _asked.is_set()
        _asked.set()
        if self._overdue:
            # The signal may come again, and must not cut the cleaning up short.
            self._overdue = False
            raise Stopped
        if first:
            self.timer.start()

    def _expire(self) -> None:
        self._overdue = True
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def deferred(grace: float = math.inf) -> Iterator[Callable[[], bool]]:
    """Yields whether SIGTERM has come. `grace` seconds after it, the block ends with `Stopped`."""
    if threading.current_thread() is not threading.main_thread():
        yield _asked.is_set
        return
    handler = _Handler(grace)
    outer = signal.signal(signal.SIGTERM, handler)
    try:
        yield _asked.is_set
    finally:
        handler.timer.cancel()
        # None stands for a handler that was not installed from Python.
        signal.signal(signal.SIGTERM, signal.SIG_DFL if outer is None else outer)
        if not isinstance(outer, _Handler):
            _asked.clear()


Metrics = dict[str, float]
Table = Sequence[Mapping[str, JsonValue]]


class Checkpoints(Protocol):
    """A stage's unfinished work, which outlives the process."""

    def put(self, name: str, write: Callable[[Path], None]) -> dict[str, str]:
        """Any rank: `write` fills an empty folder with its part. Returns the files' digests."""

    def commit(
        self, name: str, files: Mapping[str, str], models: Mapping[int, Saved] | None = None
    ) -> None:
        """One rank, after every `put`: the checkpoint counts, and only the one before it stays.

        `models` are other folders that were `put`, and stay with it.
        """

    def saved(self) -> list[Saved]:
        """The checkpoints that count, newest first."""

    def fetch(self, saved: Saved, file: str) -> Path:
        """A local copy of one file. Raises `Corrupt` unless it has its digest."""

    def fetch_all(self, saved: Saved, *, lazily: bool = False) -> Path:
        """A local folder of all its files. `lazily`, weights are downloaded as they are read."""

    def drop(self, saved: Saved) -> None:
        """One rank: a corrupt checkpoint no longer counts."""

    def append(self, text: str) -> None:
        """Any rank, with no commit: saves results of a stage that does not train."""

    def appended(self) -> Iterable[str]:
        """All such texts that are sound."""

    def deliver(self, folder: Path, stage: str) -> dict[str, str]:
        """Any rank: moves its part of the finished artifact to the store. Returns the digests."""


def _log_warning(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


@dataclass(frozen=True)
class Job:
    name: str
    seed: int
    parents: Mapping[str, Path]
    """Local folders of the parent artifacts, by role."""
    out: Path
    """An empty local folder, which becomes the artifact. Each rank has its own, for its part."""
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
    warn: Callable[[str], None] = _log_warning
    """Says what seems wrong, and a likely remedy. The words are kept with the artifact."""
    show: Callable[[str], None] = lambda sample: None
    """Shows a recent sample beside the progress bar."""
    delivered: Callable[[Mapping[str, str]], None] = lambda files: None
    """Hears the digests of the files that ranks have put in the store themselves."""
    continuable: bool = False
    """Whether to save a checkpoint after the last step, from which a longer run can go on."""
    stopping: Callable[[], bool] = lambda: False
    """True after SIGTERM: the stage should save a checkpoint and raise `Stopped`."""
