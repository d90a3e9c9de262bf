"""Tries a domain on a few problems, so that what is wrong with it shows before any training."""

import importlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import wraps
from itertools import islice
from random import Random

from pydantic import ValidationError, validate_call

from k3.config.inputs import resolve
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import TIMEOUT_SECONDS, EnvConfig, TasksConfig
from k3.data.corpus import SPLITS
from k3.envs.env import say
from k3.envs.guard import Guard
from k3.envs.play import Session, apply_rewards, demonstration
from k3.envs.prompts import PromptReply
from k3.envs.task import (
    PROMPTS,
    Problem,
    Task,
    arguments,
    build,
    env_class,
    guard_of,
    tasks_of,
)
from k3.errors import InfrastructureError, UserError

PROBLEMS = 4
"""Of each source, which are answered."""
REPLIES = ("Here is a short reply, in two sentences. It has 1 number.", "")
"""What any model may say, whatever it was asked."""
DEMONSTRATED = 50
"""Problems among which a domain must have a demonstration, if it needs any."""


def check(
    config: TasksConfig, *, vision: bool, judge: bool = True, sandbox: SandboxConfig | None = None
) -> None:
    for task in tasks_of(config):
        try_task(task, vision=vision, judge=judge, sandbox=sandbox)


def try_task(
    task: Task,
    *,
    vision: bool = True,
    judge: bool = True,
    sandbox: SandboxConfig | None = None,
    demonstrations: bool = False,
) -> None:
    """Each source must build, suit the model, fill every split and score a reply.

    `vision` and `judge` say what the run has, and `demonstrations` that SFT will ask for some.
    """
    task, seconds = replace(task, sandbox=sandbox or task.sandbox), task.config.timeout_seconds
    for index, source in enumerate(task.sources):
        place = task.key(index)
        check_entry(source, place, sandbox, seconds)
        if env_class(source.name).needs_vision and not vision:
            raise UserError(f"{place}: {source.name} shows images, and model.vision is null")
        if env_class(source.name).needs_judge and not judge:
            raise UserError(
                f"{place}: only a judge can score {source.name}; "
                "set judge.generative or judge.reward_model"
            )
        rng = Random(0)
        with _at(place, UserError):
            for split in SPLITS:
                demonstration(next(task.draw(source, split, rng)), rng, sandbox)
            if source.name == PROMPTS:
                try_rewards(list(islice(task.draw(source, "train", rng), PROBLEMS)))
            elif ":" in source.name:
                for problem in islice(task.draw(source, "train", rng), PROBLEMS):
                    _try_replies(problem, sandbox)
    if demonstrations and not demonstrates(task, sandbox):
        raise UserError(
            f"sft.conversations.{task.domain}: the domain gives no demonstrations; set it to 0 and "
            "bring conversations in sft.files, or give its environment a `demonstrate`"
        )


def demonstrates(task: Task, sandbox: SandboxConfig | None = None) -> bool:
    rng = Random(0)
    return any(demonstration(task.sample(1, rng)[0], rng, sandbox) for _ in range(DEMONSTRATED))


def try_rewards(problems: list[Problem]) -> None:
    # No tokenizer exists yet, so bytes stand in for token ids.
    pairs = [
        (problem, PromptReply(problem.content, say(text), [*text.encode(), 0]))
        for problem in problems
        for text in REPLIES
    ]
    apply_rewards([problem for problem, _ in pairs], [attempt for _, attempt in pairs])


def _try_replies(problem: Problem, sandbox: SandboxConfig | None) -> None:
    try:
        json.dumps(problem.content)
    except (TypeError, ValueError) as error:
        what = f"drew a problem that is not JSON values ({error})"
        raise problem.guard.wrong(build(problem.source).generate, what) from None
    for text in REPLIES:
        # A fault that may pass is no mistake: training masks such episodes, and says so.
        with suppress(InfrastructureError), Session(problem, sandbox) as session:
            session.answer(say(text), last=True)


def check_entry(
    source: EnvConfig,
    place: str,
    sandbox: SandboxConfig | None = None,
    seconds: float = TIMEOUT_SECONDS,
) -> None:
    """It must build from its options, and find on this machine what it needs."""
    mistakes = (UserError, InfrastructureError, ImportError, AttributeError, TypeError, ValueError)
    with _at(place, *mistakes):
        guard = guard_of(source, seconds)
        if ":" in source.name:
            guard(_import, source.name)
        cls = env_class(source.name)
        if cls.__init__ is not object.__init__:
            strict = validate_call(config={"strict": True, "arbitrary_types_allowed": True})
            strict(_signature_of(cls.__init__))(None, **arguments(source))
        if source.name == PROMPTS:
            if source.harness:
                raise UserError("a file of prompts takes no harness")
            rewards = source.options["rewards"]
            assert isinstance(rewards, list)
            for path in map(str, rewards):
                Guard(f"the module of the reward function {path}", "", seconds)(_import, path)
                resolve(path, "rewards")
        guard(guard(build, source, sandbox).require)


def _import(path: str) -> None:
    """Runs a module's own lines. If it is not there at all, resolving the path says so."""
    module = path.partition(":")[0]
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise


@contextmanager
def _at(place: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][0] if fault["loc"] else ""
        section = "" if key in ("file", "level", "columns") else ".options"
        raise UserError(f"{place}{section}.{key}: {fault['msg']}") from error
    except kinds as error:
        raise UserError(f"{place}: {error}") from error


def _signature_of(function: Callable[..., None]) -> Callable[..., None]:
    """Checks arguments without the cost of building."""
    return wraps(function)(lambda *args, **kwargs: None)
