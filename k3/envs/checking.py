"""Tries a recipe's environments before any work starts."""

from random import Random

from pydantic import ValidationError, validate_call

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import DOMAINS, TasksConfig
from k3.data.splits import SPLITS
from k3.envs.demonstrations import demonstration
from k3.envs.registry import build, env_class
from k3.envs.task import draw
from k3.errors import UserError


def check(config: TasksConfig, *, vision: bool, sandbox: SandboxConfig | None = None) -> None:
    """Each must build, suit the model, and demonstrate a problem from every split."""
    for domain in DOMAINS:
        for index, source in enumerate(config.of(domain).envs):
            place = f"tasks.{domain}.envs.{index}"
            try:
                cls = env_class(source.name)
                if cls.__init__ is not object.__init__:
                    strict = validate_call(config={"strict": True, "arbitrary_types_allowed": True})
                    strict(cls.__init__)(cls.__new__(cls), **source.options)
                build(source, sandbox).require()
            except ValidationError as error:
                fault = error.errors()[0]
                raise UserError(f"{place}.options.{fault['loc'][0]}: {fault['msg']}") from error
            except (UserError, ImportError, AttributeError, TypeError, ValueError) as error:
                raise UserError(f"{place}: {error}") from error
            if cls.needs_vision and not vision:
                raise UserError(f"{place}: {source.name} shows pictures, and model.vision is null")
            rng = Random(0)
            try:
                for split in SPLITS:
                    demonstration(next(draw(source, split, rng)), rng, sandbox)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
