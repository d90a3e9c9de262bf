"""One episode, between a policy and an environment, as messages."""

import json
from collections.abc import Callable, Generator, Sequence

from k3.config.sandbox import SandboxConfig
from k3.envs.env import Step, Work
from k3.envs.speaker import Policy
from k3.envs.task import Problem
from k3.envs.turns import say
from k3.errors import UserError
from k3.records.message import Message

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
