"""What MLflow is told, in order. While it cannot be reached, updates wait in the store."""

import json
import logging
import re
import time
import uuid
from collections.abc import Iterable
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from k3.errors import UserError
from k3.records.manifest import Record
from k3.records.storage import Storage
from k3.records.store import lease

# What MLflow is told about a run or a stage, in a form that can wait in the store.

REPORT, SOURCES = "report.html", "sources.json"
"""Files of an MLflow run that other pages link to."""
POINTER = "artifact.json"
"""A logged model's `StoredModel`."""
EXECUTION, EXECUTION_URL = "flyte.execution", "flyte.url"
"""The tags of a run on a cluster."""

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
Point = tuple[str, float, int, int]
"""A metric's name and value, the time in milliseconds, and the step."""


class Dataset(Record):
    name: str
    digest: str
    url: str
    context: str
    profile: dict[str, JsonValue]


class StoredModel(Record):
    """A model in the store. MLflow holds this in place of a second copy of the weights."""

    version: Literal[1] = 1
    store: str
    address: str
    digest: str
    """Of its files: an artifact that is deleted and made again may have other bytes."""


class Release(Record):
    path: str
    gates_failed: int
    gated: bool = True
    """Whether its recipe has any gates."""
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
    model: StoredModel | None = None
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


class Misconfigured(UserError):
    """MLflow takes no update until somebody changes its settings or ours."""


class RunIds:
    """MLflow chooses its runs' and models' ids. The store remembers them for later tasks."""

    def __init__(self, volume: Storage) -> None:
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


# Takes updates to MLflow in order. While it cannot be reached, they wait in the store.

WAITING, REFUSED = "lineage/waiting", "lineage/refused"
RETRY_SECONDS = 60.0

_log = logging.getLogger(__name__)
_failed: dict[str, float] = {}
"""When each server last failed this process. Each try at a silent one costs a time-out."""


class Outbox:
    def __init__(self, volume: Storage, uri: str, *, strict: bool = False) -> None:
        """Only a `strict` one raises `Misconfigured`: no training is lost over lineage."""
        self._volume, self._uri, self._strict = volume, uri, strict
        self.ids = RunIds(volume)

    def send(self, update: Update) -> None:
        name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
        resting = time.monotonic() - _failed.get(self._uri, -RETRY_SECONDS) < RETRY_SECONDS
        if resting or self.catch_up() or not self._deliver(name, update, late=False):
            self._volume.write(f"{WAITING}/{name}", update.model_dump_json())

    def catch_up(self) -> int:
        """Delivers what waits, whichever run left it. Returns how many updates still wait."""
        volume = self._volume
        if not volume.names(WAITING):
            return 0
        with lease(volume, "lineage", lambda: None):
            names = volume.names(WAITING)
            for done, name in enumerate(names):
                raw = volume.read(f"{WAITING}/{name}") or b""
                try:
                    if not self._deliver(name, Update.model_validate_json(raw), late=True):
                        return len(names) - done
                except ValidationError:
                    self._set_aside(name, raw.decode(errors="replace"), "it cannot be read")
                volume.remove(f"{WAITING}/{name}")
        return 0

    def registered(self) -> list[Version]:
        """The registry, once it has heard of every release."""
        from k3.lineage.registry import versions
        from k3.lineage.tracker import connect

        unread = "MLflow cannot be reached, so the registered versions are unknown"
        if self.catch_up():
            raise UserError(unread)
        try:
            return list(versions(connect(self._uri)))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{unread}: {_first_line(error)}") from error

    def unknown(self, run_ids: Iterable[str]) -> set[str]:
        """Those of MLflow's own ids that it has never heard of. Call `registered` first."""
        from k3.lineage.registry import find_run
        from k3.lineage.tracker import connect

        return {run_id for run_id in run_ids if not find_run(connect(self._uri), run_id)}

    def _deliver(self, name: str, update: Update, *, late: bool) -> bool:
        """False if the update must wait."""
        from k3.lineage.tracker import deliver  # MLflow takes seconds to import.

        try:
            deliver(self._uri, update, self.ids, late=late)
        except Refused as error:
            self._set_aside(name, update.model_dump_json(), str(error))
        except Exception as error:
            turned_away = isinstance(error, Misconfigured)
            if isinstance(error, UserError) and (self._strict or not turned_away):
                raise
            # MLflow's stores raise what their own clients do: requests, SQLAlchemy, botocore.
            if self._uri not in _failed:
                _log.warning(
                    "MLflow %s, so lineage waits in %s and catches up later: %s",
                    "takes no updates" if turned_away else "cannot be reached",
                    self._volume.url(WAITING),
                    _first_line(error),
                )
            _failed[self._uri] = time.monotonic()
            return False
        _failed.pop(self._uri, None)
        return True

    def _set_aside(self, name: str, content: str, cause: str) -> None:
        """It would else hold up all later updates for ever."""
        self._volume.write(f"{REFUSED}/{name}", content)
        _log.warning("%s was not logged: %s", self._volume.url(f"{REFUSED}/{name}"), cause)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


# The descriptions in MLflow's interface. Their links lead from a version back to its files.


class Notes:
    def __init__(self, experiment: str, update: Update, ids: RunIds) -> None:
        self._experiment, self._update, self._ids = experiment, update, ids
        self._home = f"#/experiments/{experiment}"

    def of_run(self, specialists: list[str]) -> str:
        """`specialists` are the MLflow runs that hold their curves."""
        note = f"Open {self._link('the report', None, REPORT)}. {self.of_execution()}".strip()
        if not specialists:
            return note
        plot = {"runs": specialists, "metric": "reward", "experiments": [self._experiment]}
        plot["plot_metric_keys"] = ["reward"]
        query = urlencode({k: json.dumps(v, separators=(",", ":")) for k, v in plot.items()})
        return f"{note} Compare [the specialists' curves](#/metric?{query})."

    def of_execution(self) -> str:
        tags = self._update.tags
        if EXECUTION_URL not in tags:
            return ""
        return f"Flyte runs it as [{_text(tags[EXECUTION])}]({tags[EXECUTION_URL]})."

    def of_stage(self, maker: str | None) -> str:
        """`maker` is the MLflow run that made an artifact which this one found in the store."""
        update, lines = self._update, []
        if update.parents:
            lines.append(f"Made from {self._links(update.parents.values())}.")
        if update.found:
            place = f" at {_text(path)}" if (path := update.tags.get("path")) else ""
            page = f"{self._home}/runs/{maker}"
            made = f" [This run]({page}) has its curves and [its files]({page}/artifacts)."
            lines.append(f"Found in the store{place}.{made if maker else ''}")
        if sources := [dataset for dataset in update.datasets if dataset.context == "source"]:
            lines.append(f"See {self._link('the digest of each file', update.stage, SOURCES)} in:")
            lines.append("\n".join(f"- {_text(s.url)}, `{s.digest}`" for s in sources))
        return "\n\n".join(lines)

    def of_version(self, release: Release, model_id: str) -> str:
        failed = release.gates_failed
        gates = "No gate failed." if release.gated else "Its recipe has no gates."
        if failed:
            gates = f"**Not promoted:** it failed {failed} of its gates."
        return (
            f"{gates} Open {self._link('the report', None, REPORT)} or "
            f"[the logged model]({self._home}/models/{model_id}).\n\n"
            f"Descends from {self._links(reversed(release.ancestors))}."
        )

    def _links(self, stages: Iterable[str]) -> str:
        return ", ".join(self._link(stage, stage) for stage in dict.fromkeys(stages))

    def _link(self, text: str, stage: str | None, file: str = "") -> str:
        if (run_id := self._ids.get(self._update.run, stage)) is None:
            return _text(text)
        return f"[{_text(text)}]({self._home}/runs/{run_id}{file and f'/artifacts/{file}'})"


def _text(text: str) -> str:
    """A user's path is no Markdown."""
    return re.sub(r"[^\w ./,=-]|_", lambda found: f"&#{ord(found[0])};", text)
