"""From a pretrained model to a release."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import ship, teach


@workflow
def post_train(model: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Run SFT and every later stage on a base model."""
    base = stages.adopt(launch.start_from(model, "pretrain-4", ["release"], {}, recipe, site, sets))
    return launch.finish(ship(teach(stages.sft(base))))
