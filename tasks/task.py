"""What all tasks have in common: the site's container, a type for runs, and how they fail."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import flytekit
from flytekit.core.type_engine import SimpleTransformer, TypeEngine
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.models.literals import Literal, Primitive, Scalar
from flytekit.models.types import LiteralType, SimpleType
from pydantic import BaseModel

from k3.config import load_site
from k3.config.flyte import Kind
from k3.launch.mistakes import exit_on_mistake, passing_fault
from k3.local import ON_CLUSTER
from k3.stages.ranks import launched
from k3.stages.run import Run
from k3.stages.stop import Stopped, deferred
from k3.tasks.container import options, spans_nodes
from k3.tasks.deck import show_report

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


def task(kind: Kind) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Flyte's own cache stays off: it keys folders by path, and the store does the job."""

    def declare(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            work = functools.partial(function, *args, **kwargs)
            return _in_container(kind, work) if ON_CLUSTER else _at_home(work)

        with exit_on_mistake():
            declared: Callable[P, R] = flytekit.task(call, **options(SITE, kind))
        return declared

    return declare


def named(name: str, run: Run) -> Run:
    """Names a node of the graph. Inside a workflow, a `Run` is Flyte's promise of one."""
    cast(Any, run).with_overrides(node_name=name)
    return run


def _at_home(work: Callable[[], R]) -> R:
    with exit_on_mistake():
        return _stoppable(work)


def _in_container(kind: Kind, work: Callable[[], R]) -> R:
    try:
        if spans_nodes(SITE, kind):
            # Every rank comes here. Flyte keeps the result of the first, and drops the others'.
            result = cast(R, launched(SITE.compute, lambda: _stoppable(work)))
        else:
            result = _stoppable(work)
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
