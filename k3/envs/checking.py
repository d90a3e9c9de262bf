"""Tries a recipe's environments before any work starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from random import Random

from pydantic import ValidationError, validate_call

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import DOMAINS, EnvConfig, TasksConfig
from k3.data.splits import SPLITS
from k3.envs.demonstrations import demonstration
from k3.envs.registry import arguments, build, env_class
from k3.envs.task import draw
from k3.errors import UserError
from k3.records.failure import InfrastructureError


def check(
    config: TasksConfig, *, vision: bool, judge: bool = True, sandbox: SandboxConfig | None = None
) -> None:
    """Each must build, suit the model, and have a problem in every split."""
    for domain in DOMAINS:
        for index, source in enumerate(config.of(domain).envs):
            place = f"tasks.{domain}.envs.{index}"
            check_entry(source, place, sandbox)
            if env_class(source.name).needs_vision and not vision:
                raise UserError(f"{place}: {source.name} shows pictures, and model.vision is null")
            if env_class(source.name).needs_judge and not judge:
                raise UserError(
                    f"{place}: only a judge can score {source.name}; "
                    "set judge.generative or judge.reward_model"
                )
            rng = Random(0)
            with _at(place, UserError):
                for split in SPLITS:
                    demonstration(next(draw(source, split, rng)), rng, sandbox)


def check_entry(source: EnvConfig, place: str, sandbox: SandboxConfig | None = None) -> None:
    mistakes = (UserError, InfrastructureError, ImportError, AttributeError, TypeError, ValueError)
    with _at(place, *mistakes):
        cls = env_class(source.name)
        if cls.__init__ is not object.__init__:
            strict = validate_call(config={"strict": True, "arbitrary_types_allowed": True})
            strict(_signature_of(cls.__init__))(None, **arguments(source))
        build(source, sandbox).require()


@contextmanager
def _at(place: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][0] if fault["loc"] else ""
        section = "" if key in ("file", "level") else ".options"
        raise UserError(f"{place}{section}.{key}: {fault['msg']}") from error
    except kinds as error:
        raise UserError(f"{place}: {error}") from error


def _signature_of(function: Callable[..., None]) -> Callable[..., None]:
    """Checks arguments without the cost of building."""
    return wraps(function)(lambda *args, **kwargs: None)
