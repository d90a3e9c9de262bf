"""Finds the run or the model that a user names."""

import json
from itertools import islice
from pathlib import Path

from k3.config.load import suggest
from k3.errors import UserError
from k3.pipeline.run import Journal, RunRecord
from k3.records.manifest import Manifest
from k3.records.store import MANIFEST, Store, parse_manifest

CONFIG = "config.json"


def find_run(store: Store, run_id: str | None = None) -> RunRecord:
    """Without an id, the latest run."""
    journal = Journal(store.volume)
    if run_id in (None, "latest", "previous"):
        run = next(islice(journal, int(run_id == "previous"), None), None)
    elif run_id in journal.ids():
        run = journal.read(run_id)
    else:
        run = next((run for run in journal if run_id == run.mlflow_run_id), None)
    if run:
        return run
    if not journal.ids():
        raise UserError(f"there is no run in {store.volume.url('')}; start one with `k3 run nano`")
    raise UserError(f"there is no run `{run_id}`; the latest are {', '.join(journal.ids()[:5])}")


def find_artifact(store: Store, name: str) -> Manifest | Path:
    """A stage of the latest run, an address in the store, or else a folder outside it."""
    latest = next(iter(Journal(store.volume)), None)
    stages = latest.outcomes if latest else {}
    if name in stages:
        return store.get(stages[name].address)
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if (folder / MANIFEST).is_file():
            manifest = parse_manifest((folder / MANIFEST).read_bytes(), str(folder))
            # A copy may have been edited since, so only the store's own folder is the artifact.
            if folder.resolve() == store.volume.local(manifest.address).resolve():
                return manifest
        return folder.resolve()
    address = name.removeprefix(store.volume.url("")).strip("/")
    if address.count("/") == 1 and (found := store.find(address)):
        return found
    if not stages:
        raise UserError(f"`{name}` is no folder, and the latest run has no finished stage")
    raise UserError(
        f"`{name}` is no folder and no stage of the latest run; {suggest(name, stages)}"
    )


def find_model(store: Store, name: str) -> Manifest | Path:
    found = find_artifact(store, name)
    if isinstance(found, Manifest) and CONFIG not in found.files:
        raise UserError(f"the {found.stage} artifact holds no model")
    if isinstance(found, Path) and not (found / CONFIG).is_file():
        raise UserError(f"{found} holds no model: it has no {CONFIG}")
    return found


def model_folder(store: Store, model: Manifest | Path) -> Path:
    return model if isinstance(model, Path) else store.fetch(model)


def sees(store: Store, model: Manifest | Path) -> bool:
    """Whether a model has a vision tower, without fetching its weights."""
    if isinstance(model, Path):
        place, raw = str(model / CONFIG), (model / CONFIG).read_bytes()
    else:
        name = f"{model.address}/{CONFIG}"
        place, raw = store.volume.url(name), store.volume.read(name) or b""
    try:
        config = json.loads(raw)
    except ValueError as error:
        raise UserError(f"{place} is not valid JSON: {error}") from error
    return isinstance(config, dict) and bool(config.get("vision_config"))
