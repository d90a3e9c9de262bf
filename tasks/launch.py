"""The first and the last task of a workflow."""

from functools import reduce

from k3.config import load_recipe, load_site
from k3.config.load import split_sets
from k3.local import ON_CLUSTER
from k3.pipeline import planning
from k3.pipeline.checks import begin, end
from k3.pipeline.report.terminal import print_closing
from k3.pipeline.run import Plan, Run
from k3.pipeline.runner import run_stage
from k3.tasks.task import show_report, task


@task("control")
def start(recipe: str, site: str, sets: list[str], until: str, reuse: list[str]) -> Run:
    """Checks the whole recipe. From here on its content travels with the run, not its path."""
    site, sets = split_sets(site, sets)
    plan = planning.plan_lifecycle(load_recipe(recipe, sets), load_site(site), until, reuse)
    return _begin(plan, site)


@task("control")
def start_from(
    model: str,
    after: str,
    until: str,
    domain: str,
    teachers: dict[str, str],
    recipe: str,
    site: str,
    sets: list[str],
) -> Run:
    """Starts in the middle, with a model in the place of what the chapter `after` would give."""
    site, sets = split_sets(site, sets)
    plan = planning.plan_from_model(
        load_recipe(recipe, sets), load_site(site), model, after, until, domain or None, teachers
    )
    return _begin(plan, site)


@task("control")
def start_import(source: str, site: str) -> Run:
    return begin(planning.plan_import(load_site(site), source), site)


def _begin(plan: Plan, site: str) -> Run:
    """With the artifacts that the run starts from."""
    return reduce(run_stage, plan.given, begin(plan, site))


@task("control")
def finish(run: Run) -> str:
    """Prints the results, and returns the path of the last artifact."""
    end(run)
    print_closing(run)
    if ON_CLUSTER:
        show_report(run)
    return run.outcomes[next(reversed(run.plan.given | run.plan.wanted))].path
