"""From a post-trained model to a release."""

from flytekit import workflow

from k3.tasks import launch, stages
from k3.workflows.lifecycle import ship


@workflow
def deploy(model: str, recipe: str, site: str = "", sets: list[str] = []) -> str:
    """Quantize a model, train its draft, evaluate it and release it."""
    student = stages.adopt(launch.start_from(model, "distill", ["release"], {}, recipe, site, sets))
    return launch.finish(ship(student))
