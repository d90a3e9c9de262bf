"""`k3 export`. `FORMATS`, at the end, has one function for each form that a model can leave in.

The command line reads that table, so torch is imported only by the functions.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from k3.checkpoint import hub
from k3.errors import UserError
from k3.pipeline.models import model_folder
from k3.records.manifest import Manifest
from k3.records.results import RESULTS_FILE, Results
from k3.records.store import Store

CARD = "README.md"
_KEEP_WEIGHTS = ("draft", "release")
"""Stages that hand their parent's weights on."""


@dataclass(frozen=True)
class Export:
    store: Store
    model: Manifest | Path
    source: Path
    """The model's folder."""
    destination: Path
    """An empty folder."""

    @property
    def ancestry(self) -> tuple[Manifest, ...]:
        """Parents first, and the model last. A folder outside the store has none."""
        return self.store.ancestry([self.model]) if isinstance(self.model, Manifest) else ()


def export_model(store: Store, model: Manifest | Path, destination: Path, format: str) -> None:
    """An export that fails leaves nothing behind."""
    try:
        existed = destination.exists()
        if existed and (not destination.is_dir() or any(destination.iterdir())):
            raise UserError(f"{destination}: exists, and is not an empty folder")
        export = Export(store, model, model_folder(store, model), destination)
        destination.mkdir(parents=True, exist_ok=True)
        try:
            FORMATS[format](export)
        except BaseException:
            for path in destination.iterdir() if existed else [destination]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise
    except OSError as error:
        raise UserError(f"{error.filename or destination}: {error.strerror}") from error


def _hugging_face(export: Export) -> None:
    from k3 import checkpoint

    checkpoint.export(export.source, export.destination)
    _write_card(export)


def _write_card(export: Export) -> None:
    """A model that k3 did not train keeps its makers' card."""
    from k3.pipeline.report.card import write_card

    store, model, ancestry = export.store, export.model, export.ancestry
    is_ours = isinstance(model, Manifest) and model.parents
    if (export.destination / CARD).exists() and not is_ours:
        return
    name, results = model.address if isinstance(model, Manifest) else model.name, None
    if isinstance(model, Manifest) and model.stage == "release":
        name, path = str(model.config["name"]), f"{model.parents.get('evaluate')}/{RESULTS_FILE}"
        raw = store.volume.read(path) if "evaluate" in model.parents else None
        results = Results.loads(raw, store.volume.url(path)) if raw else None
    base = next((own for own in ancestry if own.stage == "base"), None)
    theirs = (store.volume.read(f"{base.address}/{CARD}") if base else None) or b""
    write_card(export.destination, name, ancestry, results, theirs.decode(errors="replace"))


def _peft(export: Export) -> None:
    """The adapters of all LoRA stages since the last one that trained whole weights."""
    if not hub.is_published(export.source):
        raise UserError("PEFT cannot adapt K3's layers; `--format hf` has the adapters merged")
    from k3.chat import load_renderer
    from k3.checkpoint import adapters, published
    from k3.model.hf_weights import find_matrices

    if published.read_precision(export.source).weights:
        raise UserError(
            "this model computes with its weights rounded to MXFP4, adapters included, which PEFT "
            "does not do; use `--format hf`, or export a stage without qat and before quantize"
        )
    folders, start = _lora_stages(export, adapters.SETTINGS)
    if not folders:
        raise UserError("this model's last training was not LoRA, so it has no adapters to export")
    name = revision = None
    if start and start.stage == "base":
        name, revision = (start.config.get(key) for key in ("name", "revision"))
    summed = adapters.summed([adapters.read(folder) for folder in folders])
    matrices = find_matrices(published.meta_module(export.source))
    named = (str(own) if own else None for own in (name, revision))
    adapters.write_peft(summed, matrices, export.destination, *named)
    load_renderer(export.source).save(export.destination)
    if name:
        base = f"`{name}`"
    elif start:
        base = f"the model that `k3 export {start.address} DIR` writes"
    else:
        base = "the model that its stage started from"
    head = "---\nlibrary_name: peft\npipeline_tag: text-generation\ntags: [k3, lora]\n---"
    (export.destination / CARD).write_text(
        f"{head}\n\nLoRA adapters of rank {summed.rank}, trained with k3, for {base}. Load them "
        "with `PeftModel.from_pretrained`, and use this folder's tokenizer: its chat template is "
        "the one that they were trained with.\n",
        encoding="utf-8",
    )


def _lora_stages(export: Export, marker: str) -> tuple[list[Path], Manifest | None]:
    """Their folders, the first first, and the artifact that the first started from."""
    if isinstance(export.model, Path):
        return [export.source] * (export.source / marker).is_file(), None
    store, stage, folders = export.store, export.model, list[Path]()
    while marker in stage.files or stage.stage in _KEEP_WEIGHTS:
        folders += [store.fetch(stage)] if marker in stage.files else []
        stage = store.get(stage.parents["model"])
    return folders[::-1], stage


FORMATS: dict[str, Callable[[Export], None]] = {"hf": _hugging_face, "peft": _peft}
