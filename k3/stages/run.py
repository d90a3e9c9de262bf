"""One run of a workflow: the value that passes from stage to stage, and its record in the store."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from k3.artifacts.volume import Volume
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.records.manifest import Identity, Record
from k3.records.outcome import Outcome
from k3.stages.graph import stages
from k3.stages.identity import Step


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
    imports: dict[str, Path] = {}
    """The checkpoints that it starts from, likewise."""

    def steps(self) -> dict[str, Step]:
        steps = {name: Step.importing(source) for name, source in self.imports.items()}
        if self.recipe:
            for name, stage in stages(self.recipe).items():
                steps.setdefault(name, Step.of(stage, self.recipe, self.site.compute.precision))
        return {name: steps[name] for name in self.wanted}


class Run(Record):
    id: str
    """Starts with the time, so that runs sort by age."""
    plan: Plan
    site_name: str
    """The site as the user named it; empty for the default."""
    mlflow_run_id: str
    outcomes: dict[str, Outcome] = {}

    def after(self, outcomes: Iterable[Outcome]) -> Self:
        known = self.outcomes | {outcome.name: outcome for outcome in outcomes}
        return self.model_copy(update={"outcomes": known})


class Journal:
    """Runs in `runs/<id>/`. Each stage writes its own file, so parallel stages never collide."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume

    def open(self, run: Run) -> None:
        self._volume.write(f"runs/{run.id}/run.json", run.model_dump_json(indent=2))

    def add(self, run: Run, outcome: Outcome) -> None:
        self._volume.write(f"runs/{run.id}/{outcome.name}.json", outcome.model_dump_json(indent=2))

    def ids(self) -> list[str]:
        """Newest first."""
        return self._volume.names("runs")[::-1]

    def read(self, run_id: str) -> Run | None:
        if (raw := self._volume.read(f"runs/{run_id}/run.json")) is None:
            return None
        run = Run.model_validate_json(raw)
        names = [*run.plan.given, *run.plan.wanted]
        if run.plan.recipe:
            names = [name for name in stages(run.plan.recipe) if name in names]
        files = (self._volume.read(f"runs/{run_id}/{name}.json") for name in names)
        return run.after(Outcome.model_validate_json(file) for file in files if file)

    def __iter__(self) -> Iterator[Run]:
        return filter(None, map(self.read, self.ids()))
