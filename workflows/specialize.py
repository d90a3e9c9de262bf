"""From an SFT model to one domain's specialists."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import ladder


@workflow
def specialize(model: str, domain: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Measure budgets, then train the max, high and low specialists of a domain."""
    goals = launch.specialists_of(domain)
    sft = stages.adopt(launch.start_from(model, "sft", goals, {}, recipe, site, sets))
    return launch.finish(ladder(stages.budgets(sft), domain, "rl"))
