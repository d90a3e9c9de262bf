"""An MLflow run for each run of a workflow, with a child for each stage."""

import json
import logging
import math
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelInput,
    Metric,
    Param,
    RunTag,
)
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS, MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NOTE
from mlflow.utils.validation import (
    MAX_DATASET_NAME_SIZE,
    MAX_ENTITY_KEY_LENGTH,
    MAX_PARAM_VAL_LENGTH,
    MAX_TAG_VAL_LENGTH,
)

from k3.config.document import leaves
from k3.errors import UserError, causes
from k3.lineage import registry
from k3.lineage.local import FILES, SQLITE, relocate
from k3.lineage.outbox import REPORT, Misconfigured, Notes, Refused, RunIds, Update
from k3.records.storage import s3_status

LASTING = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")
"""The errors that waiting does not cure, such as that of a run which somebody deleted."""
REMEDIES: dict[int | None, str] = {
    401: "MLflow wants credentials; set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD",
    403: "MLflow forbids this client; add the host and port of the site's `mlflow` to the "
    "server's --allowed-hosts, and check the account's permissions",
    404: "no MLflow 3 answers at the site's `mlflow`; check the address and its path",
}
DIGEST_LENGTH = 16
"""MLflow has no room for a whole SHA-256, which is in the dataset's profile."""


@cache
def connect(uri: str) -> MlflowClient:
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    try:
        if not uri.startswith(SQLITE):
            return MlflowClient(uri, uri)
        # Two first runs must not both create the tables.
        with FileLock(f"{uri.removeprefix(SQLITE)}.lock"):
            relocate(uri)
            return MlflowClient(uri, uri)
    except MlflowException as error:
        raise UserError(f"MLflow cannot use {uri}: {error.message}") from error


def deliver(uri: str, update: Update, ids: RunIds, *, late: bool) -> None:
    """A `late` update may have been tried before, and have arrived without an answer."""
    try:
        with _diagnosed():
            _Delivery(uri, update, ids, late).write()
    except MlflowException as error:
        if error.error_code in LASTING:
            raise Refused(error.message) from error
        raise


def round_trip(uri: str, text: str) -> tuple[str, str]:
    """Logs a file in a run that it then deletes. Returns what came back, and where it lay."""
    client = connect(uri)
    with _diagnosed(), tempfile.TemporaryDirectory() as folder:
        run = client.create_run(_experiment(uri, "k3-doctor")).info
        try:
            client.log_text(run.run_id, text, "probe.txt")
            copy = client.download_artifacts(run.run_id, "probe.txt", folder)
        finally:
            client.delete_run(run.run_id)
        return Path(copy).read_text(), run.artifact_uri


@contextmanager
def _diagnosed() -> Iterator[None]:
    """Tells what will not mend itself from an outage."""
    try:
        yield
    except Exception as error:
        if remedy := next(filter(None, map(_remedy, causes(error))), None):
            answer = " ".join(str(error).split())[:300]
            raise Misconfigured(f"{remedy} ({answer})") from error
        raise


def _remedy(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return f"MLflow needs {error.name} for its artifacts; install it (k3[cluster] has boto3)"
    if s3_status(error) in (401, 403, 404) or type(error).__name__ == "NoCredentialsError":
        return (
            "MLflow's artifact bucket is closed to this client; give it the AWS_* keys and "
            "endpoint, or let the server pass artifacts on with --artifacts-destination"
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, MlflowException) and error.error_code not in LASTING:
        status = error.get_http_status_code()  # type: ignore[no-untyped-call]
    return REMEDIES.get(status)


class _Delivery:
    def __init__(self, uri: str, update: Update, ids: RunIds, late: bool) -> None:
        self.uri, self.update, self.ids, self.late = uri, update, ids, late
        self.client = connect(uri)
        self.parent_id = self._find_or_create(None, {})
        self.run_id = self._find_or_create(update.stage, {MLFLOW_PARENT_RUN_ID: self.parent_id})

    @cached_property
    def experiment(self) -> str:
        return _experiment(self.uri, self.update.experiment)

    @cached_property
    def notes(self) -> Notes:
        return Notes(self.experiment, self.update, self.ids)

    def write(self) -> None:
        client, update = self.client, self.update
        tags = dict(update.tags)
        for role, stage in update.parents.items():
            tags[f"parent.{role}"] = self.ids.get(update.run, stage) or ""
        if update.makes:
            self._close_killed(update.makes)
            tags["makes"] = update.makes
        self._log_inputs()
        if note := self._note():
            tags[MLFLOW_RUN_NOTE] = note[:MAX_TAG_VAL_LENGTH]
        model = None
        if update.model and update.stage:
            model = registry.log_model(client, self.experiment, self.run_id, update)
            self.ids.set_model(update.run, update.stage, model.model_id)
        metrics = [
            Metric(_name(name), value, time, step) for name, value, time, step in update.points
        ]
        for name, value, time, step in update.results:
            # A model's metric has no way to say NaN, and would read 0.
            owner = model.model_id if model and math.isfinite(value) else None
            metrics.append(Metric(_name(name), value, time, step, owner))
        client.log_batch(
            self.run_id,
            metrics,
            [
                Param(_name(key), str(value)[:MAX_PARAM_VAL_LENGTH])
                for key, value in leaves(update.params)
            ],
            [RunTag(n if n.startswith("mlflow.") else f"k3.{n}", v) for n, v in tags.items()],
        )
        if update.status:
            self._set_status(update.status)
        for name, text in update.files.items():
            client.log_text(self.run_id, text, name)
        if update.tables:
            self._list_tables()
        if model and update.release:
            description = self.notes.of_version(update.release, model.model_id)
            registry.register(client, model, self.run_id, update, description)

    def _log_inputs(self) -> None:
        update = self.update
        datasets = [
            DatasetInput(
                Dataset(
                    dataset.name[:MAX_DATASET_NAME_SIZE],
                    dataset.digest[:DIGEST_LENGTH],
                    dataset.url.partition("://")[0] if "://" in dataset.url else "local",
                    json.dumps({"uri": dataset.url}),
                    profile=json.dumps(dataset.profile),
                ),
                [InputTag("mlflow.data.context", dataset.context)],
            )
            for dataset in update.datasets
        ]
        known = (self.ids.model(update.run, stage) for stage in update.parents.values())
        models = [LoggedModelInput(model) for model in dict.fromkeys(known) if model]
        if datasets or models:
            self.client.log_inputs(self.run_id, datasets, models)

    def _note(self) -> str | None:
        update = self.update
        if update.stage is None:
            if REPORT not in update.files:
                return self.notes.of_execution()
            return self.notes.of_run(self._specialists())
        if update.found:
            return self.notes.of_stage(self._maker(update.found))
        return self.notes.of_stage(None) if update.parents or update.datasets else None

    def _specialists(self) -> list[str]:
        """A cached stage's curves are in the run that made it."""
        query = f"tags.`{MLFLOW_PARENT_RUN_ID}` = '{self.parent_id}' AND run_name LIKE 'rl-%'"
        runs = self.client.search_runs([self.experiment], query, order_by=["start_time"])
        makers = (self._maker(run.data.tags.get("k3.address", "")) for run in runs)
        return [maker for maker in makers if maker]

    def _maker(self, address: str) -> str | None:
        query = f"tags.`k3.makes` = '{address}' AND status = 'FINISHED'"
        runs = self.client.search_runs([self.experiment], query, max_results=1)
        return str(runs[0].info.run_id) if runs else None

    def _find_or_create(self, stage: str | None, tags: dict[str, str]) -> str:
        update = self.update
        if known := self.ids.get(update.run, stage):
            return known
        experiment = self.experiment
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
        for run in self.client.search_runs([self.experiment], query):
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


def _experiment(uri: str, name: str) -> str:
    client = connect(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        # MLflow's own default is a folder in the working directory.
        database = Path(uri.removeprefix(SQLITE)).resolve()
        location = str(database.with_name(FILES)) if uri.startswith(SQLITE) else None
        # Without it, the interface asks whether the experiment is about an agent's traces.
        kind = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return str(client.create_experiment(name, location, kind))
        except MlflowException:
            # Another run may have created it in the meantime.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


@cache
def _name(name: str) -> str:
    """MLflow refuses a whole batch for one name that would not do as a path."""
    path = posixpath.normpath(re.sub(r"[^\w./ -]", "_", name)[:MAX_ENTITY_KEY_LENGTH])
    return path.lstrip("./") or "_"
