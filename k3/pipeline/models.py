"""Finds the run or the model that a user names."""

import json
import re
import shutil
import tempfile
from collections.abc import Collection
from itertools import islice
from pathlib import Path, PurePosixPath

from k3.checkpoint import hub
from k3.config.load import suggest
from k3.config.recipe import BaseConfig
from k3.config.site import home
from k3.data.read.files import list_files
from k3.errors import UserError
from k3.pipeline.run import Journal, RunRecord
from k3.records.manifest import Manifest
from k3.records.storage import digest
from k3.records.store import MANIFEST, Store, WorkFolder, parse_manifest

CONFIG = "config.json"
CHECKPOINTS = "checkpoints"
"""In an artifact, the folder of the models that `save_every` kept."""
KEPT_STEP = "kept_step"
"""The metric that says after which step a stage had the weights that it handed on."""
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def checkpoint_folder(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step}"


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


def find_checkpoint(store: Store, name: str) -> Manifest | Path | None:
    """`STAGE@STEP`, or an unfinished stage's newest checkpoint. None if `name` is neither."""
    if Path(name).is_dir():
        return None
    parts = re.fullmatch(r"(.+)@([0-9]{1,12})", name)
    stage, step = parts.groups() if parts else (name, "")
    latest = next(iter(Journal(store.volume)), None)
    if latest and stage in latest.begun:
        work = WorkFolder(store.volume, latest.begun[stage].partition("/")[2])
        models = {at: model for saved in work.saved() for at, model in saved.models.items()}
        return work.fetch_all(models[_among(stage, step, models)])
    if not step or not isinstance(manifest := find_artifact(store, stage), Manifest):
        return None
    kept = int(manifest.metrics.get(KEPT_STEP, -1))
    found = (
        re.fullmatch(rf"{CHECKPOINTS}/step-([0-9]+)/{CONFIG}", file) for file in manifest.files
    )
    steps = {int(match[1]) for match in found if match} | ({kept} if kept >= 0 else set())
    chosen = _among(stage, step, steps)
    return manifest if chosen == kept else store.fetch(manifest) / checkpoint_folder(chosen)


def _among(stage: str, step: str, steps: Collection[int]) -> int:
    if not steps:
        raise UserError(
            f"{stage} has saved no checkpoint; its key save_every says how often it does"
        )
    if step and int(step) not in steps:
        known = ", ".join(f"{stage}@{own}" for own in sorted(steps))
        raise UserError(f"{stage} has no checkpoint at step {step}; there are {known}")
    return int(step) if step else max(steps)


def on_the_hub(store: Store, name: str) -> bool:
    """A mistyped path, or an artifact that is gone, is not asked for there."""
    owner, _, rest = name.partition("/")
    if not hub.is_name(name) or Path(owner).exists():
        return False
    return not re.fullmatch(r"[0-9a-f]{16}(@[0-9]+)?", rest) and not store.volume.names(owner)


def find_model(store: Store, name: str) -> Manifest | Path:
    if on_the_hub(store, name):
        return hub.locate(name)
    if _in_a_bucket(store, name):
        return download(name)
    found = find_checkpoint(store, name) or find_artifact(store, name)
    if isinstance(found, Manifest) and CONFIG not in found.files:
        raise UserError(f"the {found.stage} artifact holds no model")
    if isinstance(found, Path) and not (found / CONFIG).is_file():
        raise UserError(f"{found} holds no model: it has no {CONFIG}")
    return found


def _in_a_bucket(store: Store, name: str) -> bool:
    """A URL within the store is an artifact's address."""
    return "://" in name and not name.startswith(store.volume.url(""))


def find_source(store: Store, name: str) -> Manifest | BaseConfig:
    """`find_model` for a run, whose other tasks may not see what this one downloads."""
    if on_the_hub(store, name):
        pinned = hub.pin(name)
        return BaseConfig(name=pinned.name, revision=pinned.revision)
    if _in_a_bucket(store, name):
        return BaseConfig(path=name)
    found = find_model(store, name)
    return found if isinstance(found, Manifest) else BaseConfig(path=str(found))


def source_folder(source: BaseConfig, *, weights: bool) -> Path:
    """A Hub name must have been pinned."""
    if source.path is None:
        return hub.HubModel(source.source, source.revision or "main").folder(weights=weights)
    return download(source.path, weights=weights) if "://" in source.path else Path(source.path)


def download(url: str, *, weights: bool = True, into: Path | None = None) -> Path:
    """A model's folder in a bucket, by default to the mirror. Pickles are never fetched."""
    files = [file for file in list_files(url) if file.name.count("/") < 2]
    if all(file.name != CONFIG for file in files):
        raise UserError(f"{url} holds no model: it has no {CONFIG}")
    folder = into or home() / "mirror" / digest([[f.url, f.digest()] for f in files])[:12]
    skipped = PICKLES if weights else (*PICKLES, ".safetensors")
    for file in files:
        copy = folder / file.name
        if PurePosixPath(file.name).suffix not in skipped and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                with file.open() as stream, Path(scratch, "part").open("wb") as part:
                    shutil.copyfileobj(stream, part, 2**24)
                Path(part.name).replace(copy)
    return folder


def model_folder(store: Store, model: Manifest | Path) -> Path:
    return model if isinstance(model, Path) else store.fetch(model)


def sees(store: Store, model: Manifest | Path) -> bool:
    """Whether a model is a K3 with a vision tower, without fetching its weights."""
    if isinstance(model, Path):
        place, raw = str(model / CONFIG), (model / CONFIG).read_bytes()
    else:
        name = f"{model.address}/{CONFIG}"
        place, raw = store.volume.url(name), store.volume.read(name) or b""
    try:
        config = json.loads(raw)
    except ValueError as error:
        raise UserError(f"{place} is not valid JSON: {error}") from error
    is_k3 = isinstance(config, dict) and config.get("model_type") in hub.K3_TYPES
    return is_k3 and bool(config.get("vision_config"))
