"""A stage's unfinished work in `work/<key>/`, which only the holder of the lease touches."""

import json
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from k3.artifacts.volume import Volume


class Work:
    """Each checkpoint is a new folder, which counts once `latest.json` names it."""

    def __init__(self, volume: Volume, key: str) -> None:
        self._volume = volume
        self._folder = f"work/{key}"
        saved = json.loads(volume.read(f"{self._folder}/latest.json") or "{}")
        self._latest: str | None = saved.get("checkpoint")
        self._started: float = time.monotonic() - saved.get("seconds", 0.0)
        self.resumes = self._latest is not None
        self.out = volume.scratch(f"{self._folder}/out")

    @property
    def seconds(self) -> float:
        """Time at work, with that of earlier attempts up to their last checkpoint."""
        return time.monotonic() - self._started

    def save(self, write: Callable[[Path], None]) -> None:
        volume, name = self._volume, f"checkpoint-{uuid.uuid4().hex[:8]}"
        partial = volume.scratch(f"{self._folder}/partial")
        write(partial)
        volume.put(partial, f"{self._folder}/{name}")
        pointer = json.dumps({"checkpoint": name, "seconds": self.seconds})
        volume.write(f"{self._folder}/latest.json", pointer)
        self._latest = name
        for older in volume.names(self._folder):
            if older.startswith("checkpoint-") and older != name:
                volume.remove(f"{self._folder}/{older}")

    def latest(self) -> Path | None:
        return self._volume.get(f"{self._folder}/{self._latest}") if self._latest else None

    def discard(self) -> None:
        self._volume.remove(self._folder)
