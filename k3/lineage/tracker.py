"""An MLflow run for each run of a workflow, with a child for each stage."""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from pydantic import JsonValue

from k3.errors import UserError

FLUSH_SECONDS = 20.0
SQLITE = "sqlite:///"


@cache
def connect(uri: str) -> MlflowClient:
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    try:
        if not uri.startswith(SQLITE):
            return MlflowClient(uri, uri)
        # Two first runs must not both create the tables.
        with FileLock(f"{uri.removeprefix(SQLITE)}.lock"):
            return MlflowClient(uri, uri)
    except MlflowException as error:
        raise UserError(f"MLflow cannot use {uri}: {error.message}") from error


def start_run(uri: str, experiment: str, name: str, config: Mapping[str, JsonValue]) -> str:
    client = connect(uri)
    run = client.create_run(_experiment(uri, experiment), run_name=name)
    client.log_batch(run.info.run_id, params=list(_params(dict(config))))
    return str(run.info.run_id)


def finish_run(uri: str, run_id: str) -> None:
    connect(uri).set_terminated(run_id)


class StageLog:
    """Holds metrics back and writes them in batches, so that a training step never waits."""

    def __init__(self, client: MlflowClient, run_id: str, experiment_id: str) -> None:
        self.run_id = run_id
        self._client = client
        self._experiment_id = experiment_id
        self._pending: list[Metric] = []
        self._flushed = time.monotonic()
        self._step = 0

    def describe(self, config: Mapping[str, JsonValue]) -> None:
        self._client.log_batch(self.run_id, params=list(_params(dict(config))))

    def tag(self, name: str, value: object) -> None:
        self._client.set_tag(self.run_id, f"k3.{name}", str(value))

    def record(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Without a step, the metrics join the end of the curves."""
        self._step = self._step if step is None else step
        now = int(time.time() * 1000)
        self._pending += (Metric(_name(k), float(v), now, self._step) for k, v in metrics.items())
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def attach(self, name: str, content: str | Sequence[Mapping[str, JsonValue]]) -> None:
        if not isinstance(content, str):
            columns = list(dict.fromkeys(column for row in content for column in row))
            data = [[row.get(column) for column in columns] for row in content]
            content = json.dumps({"columns": columns, "data": data})
        self._client.log_text(self.run_id, content, name)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        self._client.log_batch(self.run_id, metrics=pending)
        self._flushed = time.monotonic()

    def close_killed(self, address: str) -> None:
        """Call under the lease: whoever else claims to be making this artifact is dead."""
        query = f"tags.`k3.makes` = '{address}' AND status = 'RUNNING'"
        for run in self._client.search_runs([self._experiment_id], query):
            self._client.set_terminated(run.info.run_id, "KILLED")
            self._client.set_terminated(run.data.tags[MLFLOW_PARENT_RUN_ID], "KILLED")
        self.tag("makes", address)

    def register(self, name: str, url: str, key: str) -> None:
        """One version for each distinct release, however often it is found in the cache."""
        client = self._client
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        if not client.search_model_versions(f"name = '{name}' AND tags.`k3.key` = '{key}'"):
            client.create_model_version(name, url, self.run_id, tags={"k3.key": key})


@contextmanager
def stage_log(uri: str, parent_id: str, name: str, tags: Mapping[str, str]) -> Iterator[StageLog]:
    client = connect(uri)
    experiment_id = client.get_run(parent_id).info.experiment_id
    tags = {MLFLOW_PARENT_RUN_ID: parent_id} | {f"k3.{k}": value for k, value in tags.items()}
    run_id = client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
    log = StageLog(client, run_id, experiment_id)
    try:
        yield log
    except BaseException as error:
        for ended in (run_id, parent_id):
            client.set_terminated(ended, "FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    else:
        client.set_terminated(run_id)
    finally:
        log.flush()


def _experiment(uri: str, name: str) -> str:
    client = connect(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        # MLflow's own default is a folder in the working directory.
        database = Path(uri.removeprefix(SQLITE)).resolve()
        location = str(database.with_name("mlflow-files")) if uri.startswith(SQLITE) else None
        try:
            return str(client.create_experiment(name, location))
        except MlflowException:
            # Another run may have created it in the meantime.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _params(value: JsonValue, path: tuple[str, ...] = ()) -> Iterator[Param]:
    """Named as `--set` names them."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _params(child, (*path, str(key)))
    else:
        yield Param(_name(".".join(path)), str(value)[:MAX_PARAM_VAL_LENGTH])


@cache
def _name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
