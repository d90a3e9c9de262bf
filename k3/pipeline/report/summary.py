"""All that the store knows of one run. A run that broke off or was collected has less."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Self

from pydantic import JsonValue

from k3.errors import UserError
from k3.lineage.log import Curves, read_curves
from k3.lineage.sources import DataSource, public, read_sources
from k3.pipeline.run import RunRecord
from k3.records.manifest import Manifest
from k3.records.results import RESULTS_FILE, Results
from k3.records.store import Store

FUNNELS = {"data": "report.json", "sft": "conversations.json"}


@dataclass(frozen=True)
class RunSummary:
    run: RunRecord
    manifests: dict[str, Manifest]
    """Of the finished stages whose artifacts are still in the store."""
    curves: dict[str, Curves]
    sources: list[DataSource]
    funnels: list[dict[str, Any]]
    """For each source of text or conversations, what each step kept."""
    results: Results | None

    @classmethod
    def of(cls, store: Store, run: RunRecord) -> Self:
        found = {name: store.find(outcome.address) for name, outcome in run.outcomes.items()}
        manifests = {name: manifest for name, manifest in found.items() if manifest}
        addresses = run.begun | {name: outcome.address for name, outcome in run.outcomes.items()}
        curves = {name: read_curves(store.volume, a.split("/")[1]) for name, a in addresses.items()}
        funnels = [
            funnel
            for stage, file in FUNNELS.items()
            if stage in manifests and file in manifests[stage].files
            for funnel in _funnels(store, f"{manifests[stage].address}/{file}")
        ]
        return cls(run, manifests, curves, sources_of(store, run), funnels, results_of(store, run))

    @property
    def domains(self) -> list[str]:
        tasks = self.run.recipe.get("tasks")
        return list(tasks) if isinstance(tasks, dict) else []

    def metric(self, stage: str, name: str) -> float | None:
        outcome = self.run.outcomes.get(stage)
        return outcome.metrics.get(name) if outcome else None


def base_name(settings: Mapping[str, JsonValue]) -> str:
    """Of a `base` artifact. A folder's path is its owner's affair, so only its name is given."""
    if name := settings.get("name"):
        return f"{name}@{revision}" if (revision := settings.get("revision")) else str(name)
    return PurePosixPath(public(str(settings.get("path")))).name


def results_of(store: Store, run: RunRecord) -> Results | None:
    if (outcome := run.outcomes.get("evaluate")) is None:
        return None
    name = f"{outcome.address}/{RESULTS_FILE}"
    raw = store.volume.read(name)
    return None if raw is None else Results.loads(raw, store.volume.url(name))


def sources_of(store: Store, run: RunRecord) -> list[DataSource]:
    given = (store.find(address) for address in run.chosen.values())
    identities = [*(manifest.identity for manifest in given if manifest), *run.wanted.values()]
    sources = (source for each in identities for source in read_sources(store.volume, each))
    return list({(source.path, source.digest): source for source in sources}.values())


def _funnels(store: Store, name: str) -> list[dict[str, Any]]:
    try:
        return list(json.loads(store.volume.read(name) or b"")["sources"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{store.volume.url(name)} is missing or has changed") from error
