"""The tasks that run stages: one for each kind of container, and one that lays out a chapter."""

from collections.abc import Iterable

import flytekit

from k3.pipeline.run import Run
from k3.pipeline.runner import run_stage
from k3.tasks.task import SITE, StageTasks, named, options, task


@task("control")
def join(branches: list[Run]) -> Run:
    return _joined(branches)


@task("data")
def data(parents: list[Run], stage: str) -> Run:
    return run_stage(_joined(parents), stage)


@task("training")
def training(parents: list[Run], stage: str) -> Run:
    return run_stage(_joined(parents), stage)


@task("on_policy")
def on_policy(parents: list[Run], stage: str) -> Run:
    return run_stage(_joined(parents), stage)


@task("sampling")
def sampling(parents: list[Run], stage: str) -> Run:
    return run_stage(_joined(parents), stage)


def _joined(branches: list[Run]) -> Run:
    return branches[0].after(outcome for run in branches for outcome in run.outcomes.values())


TASKS = StageTasks(
    {"data": data, "training": training, "on_policy": on_policy, "sampling": sampling}
)


def nodes(run: Run, start: Run, names: Iterable[str]) -> Run:
    """A node for each of these stages of `run`, which waits only for `start` and its parents."""
    steps, made, ends = run.plan.steps(), dict[str, Run](), dict[str, Run]()
    for name in names:
        stage = steps[name].stage
        parents = [parent for parent in dict.fromkeys(stage.parents.values()) if parent in made]
        branches = [made[parent] for parent in parents] or [start]
        node = TASKS.of(stage)(branches, name)
        ends = {other: end for other, end in ends.items() if other not in parents}
        made[name] = ends[name] = named(name, node)
    branches = list(ends.values()) or [start]
    return join(branches) if len(branches) > 1 else branches[0]


@flytekit.dynamic(**options(SITE, "control"))  # type: ignore[untyped-decorator]
def chapter(run: Run, title: str) -> Run:
    """The recipe is known only once a workflow runs, so its stages become nodes here."""
    steps = run.plan.steps().items()
    own = [n for n, step in steps if step.stage.spec.chapter == title and n not in run.outcomes]
    return nodes(run, run, own)


@flytekit.dynamic(**options(SITE, "control"))  # type: ignore[untyped-decorator]
def adopt(run: Run) -> Run:
    """A node for each checkpoint that the run imports."""
    return nodes(run, run, run.plan.imports)
