"""A task for each stage. It takes the run so far, and returns it with one more outcome."""

from k3.pipeline.run import Run
from k3.pipeline.runner import run_stage
from k3.tasks.task import task


@task("data")
def adopt(run: Run) -> Run:
    """Takes in the artifacts that a run starts from, and imports its checkpoints."""
    for name in (*run.plan.given, *run.plan.imports):
        run = run_stage(run, name)
    return run


@task("data")
def data(run: Run) -> Run:
    return run_stage(run, "data")


@task("data")
def tokenizer(run: Run) -> Run:
    return run_stage(run, "tokenizer")


@task("data")
def pack(run: Run) -> Run:
    return run_stage(run, "pack")


@task("training")
def pretrain(run: Run, phase: int) -> Run:
    return run_stage(run, f"pretrain-{phase}")


@task("on_policy")
def sft(run: Run) -> Run:
    return run_stage(run, "sft")


@task("training")
def reward_model(run: Run) -> Run:
    """Only a recipe with `judge.reward_model` has this stage."""
    return run_stage(run, "reward-model")


@task("sampling")
def budgets(run: Run) -> Run:
    return run_stage(run, "budgets")


@task("on_policy")
def specialist(run: Run, domain: str, effort: str) -> Run:
    return run_stage(run, f"rl-{domain}-{effort}")


@task("on_policy")
def distill(branches: list[Run]) -> Run:
    """The domains' branches meet here."""
    run = branches[0].after(outcome for branch in branches for outcome in branch.outcomes.values())
    return run_stage(run, "distill")


@task("sampling")
def quantize(run: Run) -> Run:
    return run_stage(run, "quantize")


@task("on_policy")
def draft(run: Run) -> Run:
    return run_stage(run, "draft")


@task("sampling")
def evaluate(run: Run) -> Run:
    return run_stage(run, "evaluate")


@task("data")
def release(run: Run) -> Run:
    return run_stage(run, "release")
