"""What all tasks have in common: the site's container, a type for runs, and how they fail."""

import functools
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, cast

import flytekit
from flytekit import Resources, Secret
from flytekit.core.type_engine import SimpleTransformer, TypeEngine
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.models.literals import Literal, Primitive, Scalar
from flytekit.models.types import LiteralType, SimpleType
from pydantic import BaseModel

from k3.config import load_site
from k3.config.section import needs_extra
from k3.config.site import ON_RANKS, Kind, Site
from k3.lineage.sources import public
from k3.local import ON_CLUSTER
from k3.pipeline.graph import Stage, containers
from k3.pipeline.job import Stopped, deferred
from k3.pipeline.mistakes import exit_on_mistake, passing_fault
from k3.pipeline.models import find_run
from k3.pipeline.ranks import launched
from k3.pipeline.report.page import render
from k3.pipeline.run import Run
from k3.records.html import tag
from k3.records.store import Store

# A site's wishes for a kind of task, as the arguments of `flytekit.task`.


def spans_nodes(site: Site, kind: Kind) -> bool:
    return site.flyte is not None and kind in ON_RANKS and site.compute.parallel.nodes > 1


def options(site: Site, kind: Kind, entry: str = "") -> dict[str, Any]:
    # A container cannot see the site's file, so it gets the content.
    environment = {"K3_SITE": site.model_dump_json(exclude_defaults=True)}
    if (flyte := site.flyte) is None:
        return {"environment": environment}
    site, wants = site.at(entry, kind), flyte.container(kind)
    gpus = site.gpus(kind) if wants.gpu is None else wants.gpu
    resources = Resources(
        cpu=str(wants.cpu),
        mem=wants.memory,
        gpu=str(gpus) if gpus else None,
        ephemeral_storage=wants.disk,
    )
    return {
        "container_image": wants.image,
        # With equal requests and limits, Kubernetes evicts a pod last.
        "requests": resources,
        "limits": resources,
        # NCCL and Ray pass data through /dev/shm, of which a pod else gets 64 MB.
        "shared_memory": True,
        "retries": flyte.retries,
        "timeout": timedelta(hours=wants.timeout_hours),
        "interruptible": flyte.interruptible,
        "secret_requests": [
            Secret(s.group, s.key, mount_requirement=Secret.MountType.ENV_VAR, env_var=s.variable)
            for s in flyte.secrets
        ],
        "environment": flyte.environment | environment | {"K3_IMAGE": wants.image},
        "pod_template_name": flyte.pod_template,
        "task_config": _elastic(site) if spans_nodes(site, kind) else None,
        "enable_deck": True,
        "deck_fields": (),
    }


def _elastic(site: Site) -> object:
    """A PyTorchJob with a pod for each node, in which torchrun's agent starts the ranks."""
    with needs_extra("cluster", "a site of several nodes"):
        from k3.tasks.pytorch_job import PyTorchJob
    return PyTorchJob.of(site.compute.parallel)


# The page that Flyte's interface shows for a task: the run's report so far.


def show_report(run: Run) -> None:
    store = Store(run.plan.site.store_url)
    entry, mlflow = find_run(store, run.id), public(run.plan.site.mlflow_uri).rstrip("/")
    link = None
    if entry.mlflow_run_id and mlflow.startswith("http"):
        url = f"{mlflow}/#/runs/{entry.mlflow_run_id}"
        link = tag("p", "In MLflow: ", tag("a", url, href=url, target="_blank"))
    page = render(store, entry)
    # In a frame, the report's style and the deck's own leave each other alone.
    frame = tag("iframe", srcdoc=page, sandbox="", style="width:100%;height:88vh;border:0")
    flytekit.Deck("report", tag("div", link, frame))


P = ParamSpec("P")
R = TypeVar("R")

# Flyte fixes images and resources when it registers a task, so they come from K3_SITE.
with exit_on_mistake():
    SITE = load_site()


def travels_as_json(record: type[BaseModel]) -> None:
    """As text, since Flyte's structs would turn its integers into floats."""
    TypeEngine.register(
        SimpleTransformer(
            f"k3 {record.__name__.lower()}",
            record,
            LiteralType(SimpleType.STRING),
            lambda value: Literal(Scalar(Primitive(string_value=value.model_dump_json()))),
            lambda literal: record.model_validate_json(literal.scalar.primitive.string_value),
        )
    )


travels_as_json(Run)


def task(kind: Kind, entry: str = "") -> Callable[[Callable[P, R]], Callable[P, R]]:
    """With an `entry` of the site's `stages`, the task has that one's pods and GPUs.

    Flyte's own cache stays off: it keys folders by path, and the store does the job.
    """

    def declare(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            work = functools.partial(function, *args, **kwargs)
            if ON_CLUSTER:
                return _in_container(SITE.at(entry, kind), kind, work)
            return _at_home(work)

        if entry:
            call.__name__ = call.__qualname__ = f"{function.__name__}__{entry}"
        with exit_on_mistake():
            declared: Callable[P, R] = flytekit.task(call, **options(SITE, kind, entry))
        return declared

    return declare


def for_entry(declared: Any, kind: Kind, entry: str) -> Any:
    """Flyte fixes a task's pods, so an entry of the site's `stages` takes a copy of the task."""
    function = declared.task_function.__wrapped__
    copy: Any = task(kind, entry)(function)
    # A container finds its task by name, in the function's module.
    setattr(sys.modules[function.__module__], copy.task_function.__name__, copy)
    return copy


class StageTasks:
    """The tasks that run stages: one for each container, and their copies for other meshes."""

    def __init__(self, tasks: Mapping[Kind, Any]) -> None:
        self._tasks = {(kind, ""): declared for kind, declared in tasks.items()}
        for entry in SITE.stages:
            for kind in containers(entry):
                self._tasks[kind, entry] = for_entry(tasks[kind], kind, entry)

    def of(self, stage: Stage) -> Any:
        kind, entry = stage.spec.container, max(SITE.entries(stage.name), key=len, default="")
        return self._tasks[kind, entry]


def named(name: str, run: Run) -> Run:
    """Names a node of the graph. Inside a workflow, a `Run` is Flyte's promise of one."""
    cast(Any, run).with_overrides(node_name=name)
    return run


def _at_home(work: Callable[[], R]) -> R:
    with exit_on_mistake():
        return _stoppable(work)


def _in_container(site: Site, kind: Kind, work: Callable[[], R]) -> R:
    if not spans_nodes(site, kind):
        return _reported(lambda: _stoppable(work))
    from k3.tasks.pytorch_job import keeping_the_cause

    # Every rank comes here. Flyte keeps the result of the first, and drops the others'.
    with keeping_the_cause():
        return cast(R, _reported(lambda: launched(site.compute, lambda: _stoppable(work))))


def _reported(work: Callable[[], R]) -> R:
    try:
        result = work()
    except (Exception, Stopped) as error:
        # Flyte retries nothing else, and a retry resumes from the last checkpoint.
        if (fault := passing_fault(error)) or isinstance(error, OSError):
            raise FlyteRecoverableException(fault or str(error)) from error
        raise
    if isinstance(result, Run):
        show_report(result)
    return result


def _stoppable(work: Callable[[], R]) -> R:
    with deferred(0):
        return work()
