"""The tasks of `sweep`, `ablate` and `scaling`. A trial is a run, with a task for each stage."""

import flytekit

from k3.config.load import split_sets
from k3.pipeline.experiments import design
from k3.pipeline.experiments.conclusions import publish
from k3.pipeline.experiments.design import Attempt, Study, StudyKind, TrialResult
from k3.pipeline.mistakes import exit_on_mistake
from k3.pipeline.run import Plan, Run
from k3.tasks.task import SITE, StageTasks, options, task, travels_as_json

for record in (Study, Attempt, Plan, TrialResult):
    travels_as_json(record)


@task("control")
def design_sweep(
    recipe: str,
    over: list[str],
    sets: list[str],
    site: str,
    until: str,
    seeds: int,
    seeds_from: str,
) -> Study:
    site, sets = split_sets(site, sets)
    study = design.sweep(recipe, over, sets, site, until=until, seeds=seeds, seeds_from=seeds_from)
    return design.checked(study)


@task("control")
def design_comparison(experiment: str, sets: list[str], site: str, ladder: bool) -> Study:
    site, sets = split_sets(site, sets)
    kind: StudyKind = "scaling" if ladder else "ablate"
    return design.checked(design.comparison(kind, experiment, sets, site))


@task("control")
def open_trial(study: Study, attempt: Attempt, plan: Plan) -> Run:
    return design.open_trial(study, attempt, plan)


@task("data")
def data(run: Run, stage: str) -> Run:
    return design.advance(run, stage)


@task("training")
def training(run: Run, stage: str) -> Run:
    return design.advance(run, stage)


@task("on_policy")
def on_policy(run: Run, stage: str) -> Run:
    return design.advance(run, stage)


@task("sampling")
def sampling(run: Run, stage: str) -> Run:
    return design.advance(run, stage)


@task("control")
def close_trial(attempt: Attempt, run: Run) -> TrialResult:
    return design.close_trial(attempt, run)


@task("control")
def gather(study: Study, results: list[TrialResult]) -> Study:
    return study.after(results)


@task("control")
def conclude(study: Study) -> str:
    return publish(study)


TASKS = StageTasks(
    {"data": data, "training": training, "on_policy": on_policy, "sampling": sampling}
)


@flytekit.dynamic(**options(SITE, "control"))  # type: ignore[untyped-decorator]
def conduct(study: Study) -> Study:
    """A wave of trials side by side, and then the waves that follow from their results.

    Of trials that share a stage, one makes it while the others wait for its lease.
    """
    with exit_on_mistake():
        study, wave = design.next_wave(study)
    results = []
    for attempt, plan in wave:
        run = open_trial(study, attempt, plan)
        for name, step in plan.steps().items():
            run = TASKS.of(step.stage)(run, name)
        results.append(close_trial(attempt, run))
    return conduct(gather(study, results)) if results else study
