"""One run of a workflow: the value that passes from stage to stage, and its record in the store."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal, Self, TypeVar

from pydantic import JsonValue, ValidationError

from k3.config.experiment import Trial
from k3.config.recipe import BaseConfig, Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.lineage.log import Log
from k3.lineage.outbox import Outbox, RunIds
from k3.lineage.sources import Environment
from k3.pipeline.graph import stages
from k3.pipeline.keys import IMPORT, KeyedStage
from k3.pipeline.trial import trial_steps
from k3.records.manifest import Identity, Outcome, Record
from k3.records.storage import Storage


class Plan(Record):
    recipe: Recipe | None
    """None in a run that only imports a checkpoint."""
    site: Site
    wanted: dict[str, Identity]
    """The stages to find or make, parents first. A workflow passes over the others."""
    kept: dict[str, str] = {}
    """The addresses that `--reuse` chose, by stage."""
    given: dict[str, str] = {}
    """The addresses that a run in the middle starts from, by the stage that they stand for."""
    imports: dict[str, BaseConfig] = {}
    """The checkpoints that it starts from, likewise."""
    trial: Trial | None = None
    """Set if the run is one of an experiment's."""

    def steps(self) -> dict[str, KeyedStage]:
        steps = {name: KeyedStage.importing(source) for name, source in self.imports.items()}
        if self.recipe and self.trial:
            steps |= trial_steps(self.recipe, self.trial, self.site.compute.precision)
        elif self.recipe:
            for name, stage in stages(self.recipe).items():
                steps.setdefault(
                    name, KeyedStage.of(stage, self.recipe, self.site.compute.precision)
                )
        return {name: steps[name] for name in self.wanted}


class Run(Record):
    id: str
    """Starts with the time, so that runs sort by age."""
    plan: Plan
    site_name: str
    """The site as the user named it; empty for the default."""
    outcomes: dict[str, Outcome] = {}

    def log(self, stage: str | None = None, *, strict: bool = False) -> Log:
        """The lineage of the run, or of one of its stages."""
        site, recipe = self.plan.site, self.plan.recipe
        outbox = Outbox(Storage(site.store_url), site.mlflow_uri, strict=strict)
        log = Log(outbox, recipe.name if recipe else IMPORT, self.id, stage)
        log.note_execution(site.flyte.console if site.flyte else None)
        return log

    def after(self, outcomes: Iterable[Outcome]) -> Self:
        known = self.outcomes | {outcome.name: outcome for outcome in outcomes}
        return self.model_copy(update={"outcomes": known})


# Past runs, in the store's `runs/<id>/`.

R = TypeVar("R", bound=Record)


class RunRecord(Record):
    version: Literal[1] = 1
    id: str
    mlflow_run_id: str | None = None
    """None until MLflow has been reached."""
    launched: float = 0.0
    """When the launching process started, in seconds since the epoch."""
    startup_seconds: float = 0.0
    """From then to the first stage."""
    seconds: float | None = None
    """From then to the end of the last stage; None until then."""
    recipe: dict[str, JsonValue]
    """Plain JSON, so that a run stays readable after the recipe's keys have changed."""
    compute: dict[str, JsonValue] = {}
    environment: Environment | None = None
    stages: list[str]
    parents: dict[str, list[str]] = {}
    """The stages that each wanted one reads."""
    wanted: dict[str, Identity]
    chosen: dict[str, str] = {}
    """The addresses that it was given to start from, and those that `--reuse` kept."""
    outcomes: dict[str, Outcome] = {}
    begun: dict[str, str] = {}
    """The addresses of the stages that it has begun to make, and has not finished."""

    @property
    def name(self) -> str:
        return str(self.recipe.get("name", "import"))


class Journal:
    """Each stage writes a file of its own, so stages that run side by side never collide."""

    def __init__(self, volume: Storage) -> None:
        self._volume = volume

    def open(self, entry: RunRecord) -> None:
        self._volume.write(f"runs/{entry.id}/run.json", entry.model_dump_json(indent=2))

    def close(self, run_id: str) -> None:
        if entry := self.read(run_id):
            seconds = time.time() - entry.launched
            self.open(entry.model_copy(update={"seconds": seconds, "outcomes": {}, "begun": {}}))

    def begin(self, run_id: str, stage: str, address: str) -> None:
        self._volume.write(f"runs/{run_id}/{stage}.begun", address)

    def add(self, run_id: str, outcome: Outcome) -> None:
        self._volume.write(f"runs/{run_id}/{outcome.name}.json", outcome.model_dump_json(indent=2))

    def ids(self) -> list[str]:
        """Newest first."""
        return self._volume.names("runs")[::-1]

    def read(self, run_id: str) -> RunRecord | None:
        if (entry := self._load(RunRecord, f"runs/{run_id}/run.json")) is None:
            return None
        outcomes, begun = {}, {}
        for name in entry.stages:
            if outcome := self._load(Outcome, f"runs/{run_id}/{name}.json"):
                outcomes[name] = outcome
            elif address := self._volume.read(f"runs/{run_id}/{name}.begun"):
                begun[name] = address.decode()
        ids = RunIds(self._volume)
        for name, outcome in outcomes.items():
            tracked = outcome.mlflow_run_id or ids.get(run_id, name)
            path = self._volume.url(outcome.address)  # The store may have moved since.
            outcomes[name] = outcome.model_copy(update={"mlflow_run_id": tracked, "path": path})
        tracked = entry.mlflow_run_id or ids.get(run_id, None)
        return entry.model_copy(
            update={"outcomes": outcomes, "begun": begun, "mlflow_run_id": tracked}
        )

    def _load(self, kind: type[R], name: str) -> R | None:
        try:
            return kind.model_validate_json(raw) if (raw := self._volume.read(name)) else None
        except ValidationError as error:
            raise UserError(
                f"{self._volume.url(name)} is damaged or of another version; "
                "delete its folder to forget that run"
            ) from error

    def __iter__(self) -> Iterator[RunRecord]:
        return filter(None, map(self.read, self.ids()))
