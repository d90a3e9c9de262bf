"""A task for each stage. It takes the run so far, and returns it with one more outcome."""

from k3.stages.run import Run
from k3.stages.runner import run_stage
from k3.tasks.task import task


@task()
def adopt(run: Run) -> Run:
    """Takes in the artifacts that a run starts from, and imports its checkpoints."""
    for name in (*run.plan.given, *run.plan.imports):
        run = run_stage(run, name)
    return run


@task()
def data(run: Run) -> Run:
    return run_stage(run, "data")


@task()
def tokenizer(run: Run) -> Run:
    return run_stage(run, "tokenizer")


@task()
def pack(run: Run) -> Run:
    return run_stage(run, "pack")


@task(gpu=True)
def pretrain(run: Run, phase: int) -> Run:
    return run_stage(run, f"pretrain-{phase}")


@task(gpu=True)
def sft(run: Run) -> Run:
    return run_stage(run, "sft")


@task(gpu=True)
def budgets(run: Run) -> Run:
    return run_stage(run, "budgets")


@task(gpu=True)
def specialist(run: Run, domain: str, effort: str) -> Run:
    return run_stage(run, f"rl-{domain}-{effort}")


@task(gpu=True)
def distill(branches: list[Run]) -> Run:
    """The domains' branches meet here."""
    run = branches[0].after(outcome for branch in branches for outcome in branch.outcomes.values())
    return run_stage(run, "distill")


@task(gpu=True)
def quantize(run: Run) -> Run:
    return run_stage(run, "quantize")


@task(gpu=True)
def draft(run: Run) -> Run:
    return run_stage(run, "draft")


@task(gpu=True)
def evaluate(run: Run) -> Run:
    return run_stage(run, "evaluate")


@task()
def release(run: Run) -> Run:
    return run_stage(run, "release")
