"""Episodes as messages: played by a language model, or by the environment's own solution."""

import functools
import json
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from random import Random

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs.env import Step, Style, Work, say
from k3.envs.task import Problem
from k3.errors import UserError
from k3.infer.client import LanguageModel
from k3.records.message import Message, Picture, Tool

# A language model as the player of an episode.

Policy = Callable[[Sequence[Message], Sequence[Tool]], Message]
"""From the history and the tools that were declared at its start to the next turn."""


def client_policy(model: LanguageModel) -> Policy:
    """OpenAI's API knows neither tools that are declared late nor pictures in a tool's result."""

    def speak(history: Sequence[Message], tools: Sequence[Tool]) -> Message:
        messages: list[Message] = []
        pictures: list[Picture] = []
        for message, following in zip(history, [*history[1:], None], strict=True):
            if message.role == "tool" and not isinstance(message.content, str):
                pictures += [part for part in message.content if isinstance(part, Picture)]
                messages.append(replace(message, content=message.text or "See the pictures."))
            elif not message.tools:
                messages.append(message)
            elif message.content:
                messages.append(Message("user", message.content))
            if pictures and not (following and following.role == "tool"):
                messages.append(Message("user", tuple(pictures)))
                pictures = []
        return model(messages, tools=[*tools, *(t for message in history for t in message.tools)])

    return speak


# One episode, between a policy and an environment, as messages.

MAX_TURNS = 1000

Judge = Callable[[Work], float]


def script(turns: Sequence[Message]) -> Policy:
    """Plays the turns, and then says nothing."""
    left = iter(turns)
    return lambda history, tools: next(left, say(""))


def play(
    problem: Problem, policy: Policy, sandbox: SandboxConfig | None = None, *, pause: bool = False
) -> Generator[Step, None, None]:
    """The first messages, then each reply and what it brought. The last step has no messages.

    With `pause`, each turn is played by a new instance, from a snapshot that has been JSON.
    """
    env, history = problem.start(sandbox)
    try:
        tools = env.tools
        yield Step(tuple(history))
        for _ in range(MAX_TURNS):
            reply = policy(history, tools)
            yield Step((reply,))
            if pause:
                snapshot = json.loads(json.dumps(env.snapshot()))
                env.close()
                env = problem.resume(snapshot, sandbox)
            yield (step := env.step(reply))
            if not step.messages:
                return
            if step.fresh:
                history, tools = list(step.messages), env.tools
            else:
                history = [*history, reply, *step.messages]
    finally:
        env.close()
    raise UserError(f"an episode of {problem.source.name} did not end in {MAX_TURNS} turns")


# Correct conversations for SFT, made by playing an environment's own solution.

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
