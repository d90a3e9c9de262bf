"""From an SFT model to one domain's specialists."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import teach


@workflow
def specialize(model: str, domain: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Measure budgets, then train the specialists of one domain.

    Args:
        model: An SFT model: a stage of the latest run, an address, a folder, a URL or a Hub name.
        domain: One of the recipe's `tasks`.
        recipe: A built-in recipe's name, a URL, or YAML in braces: {extends: nano, seed: 1}.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides, such as sft.optimizer.lr=3e-4 or site.compute.engine.name=builtin.
    """
    run = launch.start_from(model, "fine-tune", "teach", domain, {}, recipe, site, sets)
    return launch.finish(teach(stages.adopt(run)))
