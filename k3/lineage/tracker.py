"""An MLflow run for each run of a workflow, with a child for each stage."""

import json
import logging
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS, MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH
from pydantic import JsonValue

from k3.errors import UserError
from k3.lineage.update import Refused, RunIds, Update

SQLITE = "sqlite:///"
LASTING = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")
"""The errors that waiting does not cure, such as that of a run which somebody deleted."""


@cache
def connect(uri: str) -> MlflowClient:
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    try:
        if not uri.startswith(SQLITE):
            return MlflowClient(uri, uri)
        # Two first runs must not both create the tables.
        with FileLock(f"{uri.removeprefix(SQLITE)}.lock"):
            return MlflowClient(uri, uri)
    except MlflowException as error:
        raise UserError(f"MLflow cannot use {uri}: {error.message}") from error


def deliver(uri: str, update: Update, ids: RunIds, *, late: bool) -> None:
    """A `late` update may have been tried before, and have arrived without an answer."""
    try:
        _Delivery(uri, update, ids, late).write()
    except MlflowException as error:
        if error.error_code in LASTING:
            raise Refused(error.message) from error
        raise


class _Delivery:
    def __init__(self, uri: str, update: Update, ids: RunIds, late: bool) -> None:
        self.uri, self.update, self.ids, self.late = uri, update, ids, late
        self.client = connect(uri)
        self.parent_id = self._find_or_create(None, {})
        self.run_id = self._find_or_create(update.stage, {MLFLOW_PARENT_RUN_ID: self.parent_id})

    def write(self) -> None:
        client, update = self.client, self.update
        tags = dict(update.tags)
        for role, stage in update.parents.items():
            tags[f"parent.{role}"] = self.ids.get(update.run, stage) or ""
        if update.makes:
            self._close_killed(update.makes)
            tags["makes"] = update.makes
        client.log_batch(
            self.run_id,
            [Metric(_name(name), value, time, step) for name, value, time, step in update.points],
            list(_params(update.params)),
            [RunTag(f"k3.{name}", value) for name, value in tags.items()],
        )
        if update.status:
            self._set_status(update.status)
        for name, text in update.files.items():
            client.log_text(self.run_id, text, name)
        if update.tables:
            self._list_tables()
        if update.release:
            self._register(*update.release)

    def _find_or_create(self, stage: str | None, tags: dict[str, str]) -> str:
        update = self.update
        if known := self.ids.get(update.run, stage):
            return known
        experiment = _experiment(self.uri, update.experiment)
        name, tags = stage or update.run, tags | {"k3.run": update.run}
        query = f"tags.`k3.run` = '{update.run}' AND run_name = '{name}'"
        found = self.client.search_runs([experiment], query) if self.late else []
        run = found[0] if found else self.client.create_run(experiment, update.started, tags, name)
        self.ids.set(update.run, stage, run.info.run_id)
        return str(run.info.run_id)

    def _set_status(self, status: str) -> None:
        """A stage that fails takes its run with it, and one that is retried brings it back."""
        alone = status == "FINISHED"
        for run_id in {self.run_id} if alone else {self.run_id, self.parent_id}:
            if status == "RUNNING":
                self.client.update_run(run_id, status)
            else:
                self.client.set_terminated(run_id, status, self.update.sent)

    def _close_killed(self, address: str) -> None:
        query = f"tags.`k3.makes` = '{address}' AND status = 'RUNNING'"
        experiment = _experiment(self.uri, self.update.experiment)
        for run in self.client.search_runs([experiment], query):
            if run.info.run_id != self.run_id:
                for run_id in (run.info.run_id, run.data.tags[MLFLOW_PARENT_RUN_ID]):
                    self.client.set_terminated(run_id, "KILLED", self.update.sent)

    def _list_tables(self) -> None:
        """This tag makes the interface show a file as a table. `log_table` could only append."""
        tags = self.client.get_run(self.run_id).data.tags
        listed = [entry["path"] for entry in json.loads(tags.get(MLFLOW_LOGGED_ARTIFACTS, "[]"))]
        paths = dict.fromkeys([*listed, *self.update.tables])
        entries = [{"path": path, "type": "table"} for path in paths]
        self.client.set_tag(self.run_id, MLFLOW_LOGGED_ARTIFACTS, json.dumps(entries))

    def _register(self, url: str, key: str) -> None:
        """One version for each distinct release, however often it is found in the cache."""
        client, name = self.client, self.update.experiment
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        if client.search_model_versions(f"name = '{name}' AND tags.`k3.key` = '{key}'"):
            return
        source = url
        if self.uri.startswith("http") and "://" not in url:
            # A server takes no folder of ours for a source, so the source says where it is.
            client.log_text(self.run_id, url, "release/path.txt")
            source = f"runs:/{self.run_id}/release"
        client.create_model_version(name, source, self.run_id, {"k3.key": key, "k3.path": url})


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
    """MLflow refuses a whole batch for one name that would not do as a path."""
    path = posixpath.normpath(re.sub(r"[^\w./ -]", "_", name)[:MAX_ENTITY_KEY_LENGTH])
    return path.lstrip("./") or "_"
