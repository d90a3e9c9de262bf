"""Lets a stage whose `steps` were raised go on from where the shorter one ended."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from k3.pipeline.keys import KeyedStage
from k3.records.manifest import Manifest
from k3.records.storage import Corrupt, Saved
from k3.records.store import Store, WorkFolder, key_of

_LENGTHS = ("steps", "epochs", "total_steps")


def obstacle(step: KeyedStage) -> str | None:
    """Why this stage's first steps are not those of a shorter one."""
    if step.stage.kind == "pretrain":
        return "all phases share one cosine, which spans their steps"
    config = getattr(step.stage.settings, "config", step.stage.settings)
    if not (optimizer := getattr(config, "optimizer", None)):
        return "it does not train"
    if optimizer.warmup or optimizer.final_lr != 1:
        return (
            "its learning rate's schedule spans its steps; "
            "with `optimizer: {warmup: 0, final_lr: 1}` a stage can go on"
        )
    if config.keep != "last" or config.patience:
        return "`keep: best` and `patience` choose among all of its steps"
    return None


def go_on(
    store: Store, step: KeyedStage, parents: Mapping[str, Manifest], work: WorkFolder
) -> str | None:
    """Hands `work` the shorter stage's last checkpoint. Says what it did, if there was one."""
    if not (found := _shorter(store, step, parents)):
        return None
    shorter, length = found
    if cause := obstacle(step):
        return f"starts again, and does not go on from the finished {length}: {cause}"
    kept = WorkFolder(store.volume, shorter.key)
    if not (last := next(iter(kept.saved()), None)):
        return f"starts again, since the store no longer holds the checkpoint after {length}"

    def copied(saved: Saved) -> dict[str, str]:
        source = kept.fetch_all(saved)
        return work.put(saved.name, lambda folder: _copy(source, folder, saved.files))

    try:
        for model in last.models.values():
            copied(model)
        work.commit(last.name, copied(last), last.models)
    except Corrupt as fault:
        return f"starts again, since the checkpoint after {length} is corrupt: {fault}"
    return f"goes on from the finished {length}"


def _copy(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _shorter(
    store: Store, step: KeyedStage, parents: Mapping[str, Manifest]
) -> tuple[Manifest, str] | None:
    """The longest artifact that differs from this stage only in being shorter, and its length."""
    name, settings = step.stage.name, step.stage.settings
    stored = (store.find(f"{name}/{key}") for key in store.volume.names(name))
    wanted = _lengths(step.config)
    for manifest in sorted(filter(None, stored), key=lambda m: -sum(_lengths(m.config).values())):
        own = _lengths(manifest.config)
        if own.keys() != wanted.keys() or sum(own.values()) >= sum(wanted.values()):
            continue
        shortened = replace(step, stage=replace(step.stage, settings=_with(settings, own)))
        if key_of(shortened.identity(), dict(parents)) == manifest.key:
            path, count = next(iter(own.items()))
            return manifest, f"{count:g} {path[-1].removeprefix('total_')}"
    return None


def _lengths(config: Mapping[str, Any]) -> dict[tuple[str, ...], float]:
    """By their places in a stage's settings."""
    sections = {("config",): config.get("config"), ("phase",): config.get("phase"), (): config}
    return {
        (*path, key): section[key]
        for path, section in sections.items()
        for key in _LENGTHS
        if isinstance(section, dict) and section.get(key)
    }


def _with(settings: Any, lengths: Mapping[tuple[str, ...], float]) -> Any:
    for (*path, key), value in lengths.items():
        if path:
            inner = getattr(settings, path[0]).model_copy(update={key: value})
            settings = settings.model_copy(update={path[0]: inner})
        else:
            settings = settings.model_copy(update={key: value})
    return settings
