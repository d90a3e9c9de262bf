"""Past runs, in the store's `runs/<id>/`."""

from collections.abc import Iterator

from pydantic import JsonValue

from k3.artifacts.volume import Volume
from k3.records.manifest import Identity, Record
from k3.records.outcome import Outcome


class Entry(Record):
    id: str
    mlflow_run_id: str
    recipe: dict[str, JsonValue]
    """Plain JSON, so that a run stays readable after the recipe's keys have changed."""
    stages: list[str]
    wanted: dict[str, Identity]
    outcomes: dict[str, Outcome] = {}


class Journal:
    """Each stage writes a file of its own, so stages that run side by side never collide."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume

    def open(self, entry: Entry) -> None:
        self._volume.write(f"runs/{entry.id}/run.json", entry.model_dump_json(indent=2))

    def add(self, run_id: str, outcome: Outcome) -> None:
        self._volume.write(f"runs/{run_id}/{outcome.name}.json", outcome.model_dump_json(indent=2))

    def ids(self) -> list[str]:
        """Newest first."""
        return self._volume.names("runs")[::-1]

    def read(self, run_id: str) -> Entry | None:
        if (raw := self._volume.read(f"runs/{run_id}/run.json")) is None:
            return None
        entry = Entry.model_validate_json(raw)
        files = {name: self._volume.read(f"runs/{run_id}/{name}.json") for name in entry.stages}
        outcomes = {name: Outcome.model_validate_json(file) for name, file in files.items() if file}
        return entry.model_copy(update={"outcomes": outcomes})

    def __iter__(self) -> Iterator[Entry]:
        return filter(None, map(self.read, self.ids()))
