"""The first and the last task of a workflow."""

from k3.config import load_recipe, load_site
from k3.local import ON_CLUSTER
from k3.pipeline import planning
from k3.pipeline.checks import begin, end
from k3.pipeline.report.terminal import print_closing
from k3.pipeline.run import Run
from k3.tasks.task import show_report, task


@task("data")
def start(recipe: str, site: str, sets: list[str], until: str, reuse: list[str]) -> Run:
    """Checks the whole recipe. From here on its content travels with the run, not its path."""
    plan = planning.plan_lifecycle(load_recipe(recipe, sets), load_site(site), until, reuse)
    return begin(plan, site)


@task("data")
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
    plan = planning.plan_from_model(
        load_recipe(recipe, sets), load_site(site), model, after, until, domain or None, teachers
    )
    return begin(plan, site)


@task("data")
def start_import(source: str, site: str) -> Run:
    return begin(planning.plan_import(load_site(site), source), site)


@task("data")
def finish(run: Run) -> str:
    """Prints the results, and returns the path of the last artifact."""
    end(run)
    print_closing(run)
    if ON_CLUSTER:
        show_report(run)
    return run.outcomes[next(reversed(run.plan.given | run.plan.wanted))].path
