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
        model: An SFT model: a stage of the latest run, an address, a folder, a URL or a Hub name.
        recipe: A built-in recipe's name, a URL, or YAML in braces: {extends: nano, seed: 1}.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides, such as sft.optimizer.lr=3e-4 or site.compute.engine.name=builtin.
        teachers: Models that stand for specialists, by stage, such as rl-coding-max.
    """
    run = launch.start_from(model, "fine-tune", "teach", "", teachers, recipe, site, sets)
    return launch.finish(teach(stages.adopt(run)))
