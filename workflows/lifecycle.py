"""The whole life of a model, from text to a released checkpoint."""

from flytekit import workflow

from k3.config.tasks import DOMAINS
from k3.pipeline.run import Run
from k3.tasks import launch, stages
from k3.tasks.task import named


@workflow
def lifecycle(
    recipe: str, site: str = "", sets: list[str] = [], until: str = "release", reuse: list[str] = []
) -> str:
    """Pretrain, specialise, distill and release the model that a recipe declares.

    Args:
        recipe: A built-in recipe's name, a recipe's YAML, or a path that the tasks can read.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the recipe's keys, such as sft.optimizer.lr=3e-4.
        until: The last stage to run, such as pack, pretrain-4, sft, rl-agent-max or distill.
        reuse: Stages to keep, with their ancestors, in spite of edits to the code.
    """
    run = launch.start(recipe, site, sets, until, reuse)
    tokens = stages.pack(stages.tokenizer(stages.data(run)))
    base = pretrain(tokens)
    student = teach(stages.sft(base))
    return launch.finish(ship(student))


def pretrain(run: Run) -> Run:
    """Four phases of growing context, under one cosine."""
    for phase in (1, 2, 3, 4):
        run = named(f"pretrain-{phase}", stages.pretrain(run, phase))
    return run


def teach(sft: Run) -> Run:
    """Nine specialists, three domains by three efforts, teach one student."""
    measured = stages.budgets(stages.reward_model(sft))
    return stages.distill([ladder(measured, domain, f"rl-{domain}") for domain in DOMAINS])


def ladder(run: Run, domain: str, label: str) -> Run:
    """A domain's specialists, each with a tighter token budget than the last."""
    for effort in ("max", "high", "low"):
        run = named(f"{label}-{effort}", stages.specialist(run, domain, effort))
    return run


def ship(student: Run) -> Run:
    """Pack the experts as MXFP4, train a draft for them, measure, and release."""
    return stages.release(stages.evaluate(stages.draft(stages.quantize(student))))
