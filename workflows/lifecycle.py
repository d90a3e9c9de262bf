"""The whole life of a model. Each stage that the recipe asks for is a node of its chapter."""

from flytekit import workflow

from k3.pipeline.run import Run
from k3.tasks import launch, stages
from k3.tasks.task import named


@workflow
def lifecycle(
    recipe: str, site: str = "", sets: list[str] = [], until: str = "release", reuse: list[str] = []
) -> str:
    """Pretrain, specialise, distill and release the model that a recipe declares.

    Args:
        recipe: A built-in recipe's name, a URL, or YAML in braces: {extends: nano, seed: 1}.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides, such as sft.optimizer.lr=3e-4 or site.compute.engine.name=builtin.
        until: The last stage to run, such as pack, pretrain-4, sft, rl-agent-max or distill.
        reuse: Stages to keep, with their ancestors, in spite of edits to the code.
    """
    run = launch.start(recipe, site, sets, until, reuse)
    return launch.finish(ship(teach(fine_tune(pretrain(run)))))


def pretrain(run: Run) -> Run:
    """data → tokenizer → pack → four phases of growing context; or a published base."""
    return named("pretrain", stages.chapter(run, "pretrain"))


def fine_tune(base: Run) -> Run:
    """sft on demonstrations and conversations → dpo on preference pairs."""
    return named("fine-tune", stages.chapter(base, "fine-tune"))


def teach(tuned: Run) -> Run:
    """reward-model, budgets → a specialist for each domain and effort, side by side → distill."""
    return named("teach", stages.chapter(tuned, "teach"))


def ship(student: Run) -> Run:
    """quantize to MXFP4 → draft → evaluate → release."""
    return named("ship", stages.chapter(student, "ship"))
