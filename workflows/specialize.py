"""From an SFT model to one domain's specialists."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import teach


@workflow
def specialize(model: str, domain: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Measure budgets, then train the specialists of one domain.

    Args:
        model: An SFT model: a stage of the latest run, an artifact's address, or a folder.
        domain: One of the recipe's `tasks`.
        recipe: A built-in recipe's name, a recipe's YAML, or a path that the tasks can read.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the recipe's keys, such as sft.optimizer.lr=3e-4.
    """
    run = launch.start_from(model, "fine-tune", "teach", domain, {}, recipe, site, sets)
    return launch.finish(teach(stages.adopt(run)))
