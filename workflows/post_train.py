"""From a pretrained model to a release."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import fine_tune, ship, teach


@workflow
def post_train(model: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Run SFT and every later stage on a base model.

    Args:
        model: A base model: a stage of the latest run, an address, a folder, a URL or a Hub name.
        recipe: A built-in recipe's name, a URL, or YAML in braces: {extends: nano, seed: 1}.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides, such as sft.optimizer.lr=3e-4 or site.compute.engine.name=builtin.
    """
    base = stages.adopt(launch.start_from(model, "pretrain", "ship", "", {}, recipe, site, sets))
    return launch.finish(ship(teach(fine_tune(base))))
