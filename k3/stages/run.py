"""One run of a workflow: the value that passes from stage to stage."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from k3.artifacts.volume import Volume
from k3.config.experiment import Trial
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.lineage.courier import Courier
from k3.lineage.log import Log
from k3.records.manifest import Identity, Record
from k3.records.outcome import Outcome
from k3.stages.graph import stages
from k3.stages.identity import IMPORT, Step
from k3.stages.trial import trial_steps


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
    trial: Trial | None = None
    """Set if the run is one of an experiment's."""

    def steps(self) -> dict[str, Step]:
        steps = {name: Step.importing(source) for name, source in self.imports.items()}
        if self.recipe and self.trial:
            steps |= trial_steps(self.recipe, self.trial, self.site.compute.precision)
        elif self.recipe:
            for name, stage in stages(self.recipe).items():
                steps.setdefault(name, Step.of(stage, self.recipe, self.site.compute.precision))
        return {name: steps[name] for name in self.wanted}


class Run(Record):
    id: str
    """Starts with the time, so that runs sort by age."""
    plan: Plan
    site_name: str
    """The site as the user named it; empty for the default."""
    outcomes: dict[str, Outcome] = {}

    def log(self, stage: str | None = None) -> Log:
        """The lineage of the run, or of one of its stages."""
        site, recipe = self.plan.site, self.plan.recipe
        courier = Courier(Volume(site.store_url), site.mlflow_uri)
        return Log(courier, recipe.name if recipe else IMPORT, self.id, stage)

    def after(self, outcomes: Iterable[Outcome]) -> Self:
        known = self.outcomes | {outcome.name: outcome for outcome in outcomes}
        return self.model_copy(update={"outcomes": known})
