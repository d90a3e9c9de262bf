"""What MLflow is told about a run or a stage, in a form that can wait in the store."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, JsonValue

from k3.artifacts.volume import Volume
from k3.records.manifest import Record

REPORT, SOURCES = "report.html", "sources.json"
"""Files of an MLflow run that other pages link to."""

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
Point = tuple[str, float, int, int]
"""A metric's name and value, the time in milliseconds, and the step."""


class Dataset(Record):
    name: str
    digest: str
    url: str
    context: str
    profile: dict[str, JsonValue]


class Stored(Record):
    """A model in the store. MLflow holds this in place of a second copy of the weights."""

    version: Literal[1] = 1
    store: str
    address: str
    digest: str
    """Of its files: an artifact that is deleted and made again may have other bytes."""


class Release(Record):
    path: str
    gates_failed: int
    ancestors: list[str]
    """The stages of the same run that it descends from, parents first."""


class Update(BaseModel):
    """Delivering one twice does no harm."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    version: Literal[1] = 1
    experiment: str
    run: str
    stage: str | None
    """None for the run itself, which is its stages' parent in MLflow."""
    started: int
    sent: int = 0
    """Both in milliseconds, so that a late delivery still shows the true times."""
    status: Status | None = None
    params: dict[str, JsonValue] = {}
    tags: dict[str, str] = {}
    """With `k3.` before their names, unless those start with `mlflow.`."""
    parents: dict[str, str] = {}
    """The stages of the same run that this one reads, by role."""
    datasets: list[Dataset] = []
    points: list[Point] = []
    results: list[Point] = []
    """The final metrics, which also belong to the stage's model."""
    files: dict[str, str] = {}
    tables: list[str] = []
    """Those of `files` that are tables."""
    makes: str | None = None
    """The address that the stage has just begun to work on, under the lease."""
    found: str | None = None
    """The address that it found in the store instead."""
    model: Stored | None = None
    requirements: str = ""
    """What loading the model takes."""
    release: Release | None = None
    """Registers the model."""


class Version(NamedTuple):
    """One in MLflow's registry."""

    name: str
    version: str
    aliases: tuple[str, ...]
    address: str

    @property
    def uris(self) -> list[str]:
        """As they go on after `models:/`."""
        return [*(f"{self.name}@{alias}" for alias in self.aliases), f"{self.name}/{self.version}"]

    def __str__(self) -> str:
        return " ".join([f"{self.name} version {self.version}", *(f"@{a}" for a in self.aliases)])


class Refused(Exception):
    """MLflow understood an update and will never take it."""


class RunIds:
    """MLflow chooses its runs' and models' ids. The store remembers them for later tasks."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._known: dict[str, str] = {}

    def get(self, run: str, stage: str | None) -> str | None:
        name = _name(run, stage)
        if name not in self._known and (stored := self._volume.read(name)):
            self._known[name] = stored.decode()
        return self._known.get(name)

    def set(self, run: str, stage: str | None, run_id: str) -> None:
        self._known[_name(run, stage)] = run_id
        self._volume.write(_name(run, stage), run_id)

    def model(self, run: str, stage: str) -> str | None:
        return self.get(run, f"{stage}.model")

    def set_model(self, run: str, stage: str, model_id: str) -> None:
        self.set(run, f"{stage}.model", model_id)


def _name(run: str, stage: str | None) -> str:
    return f"runs/{run}/{stage or 'run'}.mlflow"
