"""Correct conversations for SFT, made by playing an environment's own solution."""

from dataclasses import dataclass
from random import Random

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


def demonstrate(problem: Problem, rng: Random) -> Demonstration:
    """At a random effort. The verifier checks every one."""
    effort = rng.choice(EFFORTS)
    (style,) = rng.choices(STYLES, STYLE_WEIGHTS[effort])
    env, messages = problem.start()
    reward = 0.0
    for reply in env.demonstrate(problem.content, style):
        step = env.step(reply)
        messages += [reply, *step.messages]
        reward = step.reward
    if reward != 1:
        raise UserError(
            f"the environment {problem.source.name} gives its own {style} demonstration "
            f"a reward of {reward}, on the problem {problem.content}"
        )
    return Demonstration(messages, env.tools, effort)
