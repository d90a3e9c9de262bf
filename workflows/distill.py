"""From an SFT model and its specialists to one student."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import teach


@workflow
def distill(
    model: str, recipe: str, site: str = "", sets: list[str] = [], teachers: dict[str, str] = {}
) -> str:
    """Distill the specialists. Those that `teachers` leaves out are found or else trained.

    Args:
        model: An SFT model: a stage of the latest run, an artifact's address, or a folder.
        recipe: A built-in recipe's name, a recipe's YAML, or a path that the tasks can read.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the recipe's keys, such as sft.optimizer.lr=3e-4.
        teachers: Models that stand for specialists, by stage, such as rl-coding-max.
    """
    run = launch.start_from(model, "fine-tune", "teach", "", teachers, recipe, site, sets)
    return launch.finish(teach(stages.adopt(run)))
