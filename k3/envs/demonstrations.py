"""Correct conversations for SFT, made by playing an environment's own solution."""

import functools
import logging
from dataclasses import dataclass
from random import Random

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs.env import Style
from k3.envs.task import Problem
from k3.errors import UserError
from k3.records.message import Message, Tool

STYLES: tuple[Style, ...] = ("short", "medium", "long")
# The effort favours one length only loosely. RL can choose among styles that it has seen at every
# effort; it cannot shorten one that never varied.
STYLE_WEIGHTS: dict[Effort, tuple[int, ...]] = {
    "low": (5, 3, 2),
    "high": (2, 5, 3),
    "max": (3, 3, 4),
}


@dataclass(frozen=True)
class Demonstration:
    messages: list[Message]
    tools: tuple[Tool, ...]
    effort: Effort


def demonstration(
    problem: Problem, rng: Random, sandbox: SandboxConfig | None = None
) -> Demonstration | None:
    """At a random effort; none if the problem has none. The verifier checks every one.

    It ends where the history is first replaced, since later turns see another context. Published
    data sets have rows whose solution fails, so a file's is left out, where a generator's is a bug.
    """
    effort = rng.choice(EFFORTS)
    (style,) = rng.choices(STYLES, STYLE_WEIGHTS[effort])
    env, messages = problem.start(sandbox)
    with env:
        tools, replaced = env.tools, False
        if not (replies := env.demonstrate(problem.content, style)):
            return None
        for reply in replies:
            step = env.step(reply)
            if not replaced:
                messages += [reply] if step.fresh else [reply, *step.messages]
            replaced |= step.fresh
    if step.best >= env.full_marks:
        return Demonstration(messages, tools, effort)
    if problem.source.file:
        _warn_once(problem.source.file, env.identity(problem.content))
        return None
    raise UserError(
        f"the environment {problem.source.name} gives its own {style} demonstration "
        f"a reward of {step.best}, on the problem {str(problem.content)[:500]}"
    )


@functools.cache
def _warn_once(file: str, problem: str) -> None:
    logging.getLogger(__name__).warning(
        "%s: the verifier refuses the solution of %r, so it is not taught", file, problem[:200]
    )
