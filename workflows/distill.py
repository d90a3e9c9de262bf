"""From an SFT model and its specialists to one student."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import teach


@workflow
def distill(
    model: str, recipe: str, site: str = "", sets: list[str] = [], teachers: dict[str, str] = {}
) -> str:
    """Distill nine specialists. Those that `teachers` leaves out are found or else trained."""
    sft = stages.adopt(launch.start_from(model, "sft", ["distill"], teachers, recipe, site, sets))
    return launch.finish(teach(sft))
