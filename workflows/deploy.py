"""From a post-trained model to a release."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import ship


@workflow
def deploy(model: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Quantize a model, train its draft, evaluate it and release it.

    Args:
        model: A post-trained model: a stage of the latest run, an artifact's address, or a folder.
        recipe: A built-in recipe's name, a recipe's YAML, or a path that the tasks can read.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the recipe's keys, such as sft.optimizer.lr=3e-4.
    """
    student = stages.adopt(launch.start_from(model, "teach", "ship", "", {}, recipe, site, sets))
    return launch.finish(ship(student))
