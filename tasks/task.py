"""What all tasks have in common: the site's container, a type for runs, and how they fail.

The settings for a cluster compile, but have not run on one.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import flytekit
from flytekit.core.type_engine import SimpleTransformer, TypeEngine
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.models.literals import Literal, Primitive, Scalar
from flytekit.models.types import LiteralType, SimpleType

from k3.config import load_site
from k3.launch.mistakes import exit_on_mistake
from k3.local import ON_CLUSTER
from k3.stages.run import Run

P = ParamSpec("P")
R = TypeVar("R")

# Flyte fixes images and resources when it registers a task, so they come from K3_SITE.
with exit_on_mistake():
    SITE = load_site()

# A run travels as JSON text, since Flyte's structs would turn its integers into floats.
TypeEngine.register(
    SimpleTransformer(
        "k3 run",
        Run,
        LiteralType(SimpleType.STRING),
        lambda run: Literal(Scalar(Primitive(string_value=run.model_dump_json()))),
        lambda literal: Run.model_validate_json(literal.scalar.primitive.string_value),
    )
)


def task(*, gpu: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Flyte's own cache stays off: it keys folders by path, and the store does the job."""
    wants = SITE.resources
    gpus = str(wants.gpu) if gpu and wants.gpu else None

    def declare(function: Callable[P, R]) -> Callable[P, R]:
        declared: Callable[P, R] = flytekit.task(
            _guarded(function),
            container_image=SITE.image,
            resources=flytekit.Resources(cpu=str(wants.cpu), mem=wants.memory, gpu=gpus),
            retries=SITE.retries,
            environment={"K3_SITE": SITE.model_dump_json()},
        )
        return declared

    return declare


def named(name: str, run: Run) -> Run:
    """Names a node of the graph. Inside a workflow, a `Run` is Flyte's promise of one."""
    cast(Any, run).with_overrides(node_name=name)
    return run


def _guarded(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not ON_CLUSTER:
            with exit_on_mistake():
                return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except OSError as error:
            # Flyte retries nothing else, and a retry resumes from the last checkpoint.
            raise FlyteRecoverableException(str(error)) from error

    return call
