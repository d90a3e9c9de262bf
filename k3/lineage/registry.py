"""MLflow's logged models, and the registry's versions and aliases."""

import json
import platform
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import mlflow
import yaml
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from k3.lineage.outbox import POINTER, StoredModel, Update, Version
from k3.lineage.pyfunc import signature

CANDIDATE, CHAMPION = "candidate", "champion"
"""The aliases of the newest version, and of the newest that failed no gate."""


def versions(client: MlflowClient) -> Iterator[Version]:
    """All that stand for an artifact, under any name."""
    aliases: dict[str, dict[str, object]] = {}
    token = None
    while True:
        page = client.search_model_versions(max_results=1000, page_token=token)
        for found in page:
            if address := found.tags.get("k3.address") or _address_of_run(client, found.run_id):
                if found.name not in aliases:
                    aliases[found.name] = client.get_registered_model(found.name).aliases
                number = str(found.version)
                own = sorted(a for a, v in aliases[found.name].items() if str(v) == number)
                yield Version(found.name, number, tuple(own), address)
        if not (token := page.token):
            return


def _address_of_run(client: MlflowClient, run_id: str | None) -> str | None:
    """For a version that a user registered from a stage's logged model."""
    run = find_run(client, run_id) if run_id else None
    return run.data.tags.get("k3.address") if run else None


def find_run(client: MlflowClient, run_id: str) -> Run | None:
    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def log_model(client: MlflowClient, experiment: str, run_id: str, update: Update) -> LoggedModel:
    """One logged model for each distinct artifact, however often it is found in the cache."""
    assert update.model
    stored = update.model
    found = client.search_logged_models([experiment], _query(stored), max_results=1)
    model = found[0] if found else None
    if model is None:
        model = client.create_logged_model(experiment, update.stage, run_id, _tags(stored))
    if model.status != LoggedModelStatus.READY:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in _files(model, stored, update.requirements).items():
                Path(folder, name).write_text(text, "utf-8")
            client.log_model_artifacts(model.model_id, folder)
        client.finalize_logged_model(model.model_id, "READY")
    # MLflow fails on an output that it has already.
    outputs = client.get_run(run_id).outputs if found else None
    if not (outputs and any(o.model_id == model.model_id for o in outputs.model_outputs)):
        step = max((step for *_, step in update.results), default=0)
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
    return model


def register(
    client: MlflowClient, model: LoggedModel, run_id: str, update: Update, description: str
) -> None:
    """One version for each distinct release. A cached one leaves the aliases where they are."""
    assert update.model and update.release
    name, release = update.experiment, update.release
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    found = client.search_model_versions(f"name = '{name}' AND {_query(update.model)}")
    if found and "k3.gates" in found[0].tags:
        return
    # With a source of `models:/<id>`, MLflow would look in its default database, not in this one.
    version = (
        found[0]
        if found
        else client.create_model_version(
            name,
            model.artifact_location,
            run_id,
            _tags(update.model) | {"k3.path": release.path},
            description=description,
            model_id=model.model_id,
        )
    )
    number = str(version.version)
    listed = json.dumps([{"name": name, "version": number}])
    client.set_logged_model_tags(model.model_id, {MLFLOW_MODEL_VERSIONS: listed})
    for alias in (CANDIDATE,) if release.gates_failed else (CANDIDATE, CHAMPION):
        client.set_registered_model_alias(name, alias, number)
    # It goes last, so that a delivery which broke off is finished by the next.
    verdict = "failed" if release.gates_failed else "passed" if release.gated else "none"
    client.set_model_version_tag(name, number, "k3.gates", verdict)


def _tags(stored: StoredModel) -> dict[str, str]:
    return {"k3.address": stored.address, "k3.digest": stored.digest}


def _query(stored: StoredModel) -> str:
    return " AND ".join(f"tags.`{name}` = '{value}'" for name, value in _tags(stored).items())


def _files(model: LoggedModel, stored: StoredModel, requirements: str) -> dict[str, str]:
    """Written out here, since MLflow's own way loads the model to guess at its requirements."""
    python = platform.python_version()
    flavor = {
        "loader_module": "k3.lineage.pyfunc",
        "data": POINTER,
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    description = {
        "flavors": {"python_function": flavor},
        "signature": signature(stored),
        "model_id": model.model_id,
        "run_id": model.source_run_id,
        "mlflow_version": mlflow.__version__,
        "utc_time_created": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}",
    }
    return {
        "MLmodel": yaml.safe_dump(description),
        POINTER: stored.model_dump_json(indent=2),
        "requirements.txt": requirements,
        "python_env.yaml": yaml.safe_dump(
            {"python": python, "build_dependencies": [], "dependencies": ["-r requirements.txt"]}
        ),
    }
