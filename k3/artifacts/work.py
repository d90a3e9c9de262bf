"""A stage's unfinished work in `work/<key>/`, which only the lease's holder and its ranks touch."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from k3.artifacts.digest import file_digests, files_in
from k3.artifacts.volume import Volume
from k3.records.manifest import Record
from k3.records.saved import Saved

POINTER = "latest.json"
OUT = "out"
KEPT = 2


class _Pointer(Record):
    version: Literal[1] = 1
    seconds: float = 0.0
    checkpoints: list[Saved] = []


class Work:
    """Each checkpoint is a new folder, which counts once `latest.json` names it."""

    def __init__(self, volume: Volume, key: str) -> None:
        self._volume = volume
        self._folder = f"work/{key}"
        self._started = time.monotonic() - self._pointer().seconds
        self.out = volume.local(f"{self._folder}/{OUT}")

    @property
    def seconds(self) -> float:
        """Time at work, with that of earlier attempts up to their last checkpoint."""
        return time.monotonic() - self._started

    def begin(self) -> None:
        """Clears away what an earlier attempt left unfinished."""
        self.tidy()
        self.out.mkdir(parents=True)

    def tidy(self) -> None:
        """Keeps only the checkpoints that count."""
        self._remove_all_but(*(saved.name for saved in self.saved()))

    def put(self, name: str, write: Callable[[Path], None]) -> dict[str, str]:
        # A machine that never commits would else keep a copy of every checkpoint.
        if not self._volume.is_local:
            for copy in self._volume.local(self._folder).glob("*/"):
                if copy.name not in (OUT, name) and not copy.name.startswith("writing-"):
                    shutil.rmtree(copy, ignore_errors=True)
        folder = self._volume.scratch(f"{self._folder}/writing-{uuid.uuid4().hex}")
        try:
            write(folder)
            files = file_digests(files_in(folder))
            self._volume.put(folder, f"{self._folder}/{name}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return files

    def commit(self, name: str, files: Mapping[str, str]) -> None:
        kept = [Saved(name, dict(files)), *self.saved()][:KEPT]
        self._point_to(kept)
        self._remove_all_but(OUT, *(saved.name for saved in kept))

    def saved(self) -> list[Saved]:
        return self._pointer().checkpoints

    def fetch(self, saved: Saved, file: str) -> Path:
        return self._volume.get(f"{self._folder}/{saved.name}", {file: saved.files[file]}) / file

    def drop(self, saved: Saved) -> None:
        self._point_to([other for other in self.saved() if other.name != saved.name])

    def discard(self) -> None:
        self._volume.remove(self._folder)

    def _pointer(self) -> _Pointer:
        name = f"{self._folder}/{POINTER}"
        try:
            return _Pointer.model_validate_json(self._volume.read(name) or "{}")
        except ValidationError:
            logging.getLogger(__name__).warning(
                "%s is damaged or of another version, so the stage starts again",
                self._volume.url(name),
            )
            self._volume.remove(name)
            return _Pointer()

    def _point_to(self, checkpoints: list[Saved]) -> None:
        pointer = _Pointer(seconds=self.seconds, checkpoints=checkpoints)
        self._volume.write(f"{self._folder}/{POINTER}", pointer.model_dump_json())

    def _remove_all_but(self, *kept: str) -> None:
        mirror = self._volume.local(self._folder)
        names = {*self._volume.names(self._folder), *(path.name for path in mirror.glob("*"))}
        for name in names - {POINTER, *kept}:
            self._volume.remove(f"{self._folder}/{name}")
