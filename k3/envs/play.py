"""The episode loop, for every player: an engine, a client, a script or a demonstration."""

import functools
import json
import logging
import reprlib
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Self

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Effort
from k3.envs.env import Content, Step, Style, ToolEnv, Work, say
from k3.envs.prompts import PromptReply, Prompts, ScoredStep, TrainerState
from k3.envs.task import PROMPTS, Problem, are_messages, build
from k3.errors import UserError
from k3.infer.client import LanguageModel
from k3.records.message import Image, Message, Tool

MAX_TURNS = 1000
"""Of a player that has no limit on tokens."""

Policy = Callable[[Sequence[Message], Sequence[Tool]], Message]
"""From the history and the tools that were declared at its start to the next turn."""

WorkScorer = Callable[[Work], float]


class Session:
    """The environment's side of one episode, and its rules, whoever writes the replies.

    `play` drives one at a time, and RL's scheduler many at once.
    """

    def __init__(
        self, problem: Problem, sandbox: SandboxConfig | None, snapshot: Content | None = None
    ) -> None:
        self.problem, self.guard, self.ended = problem, problem.guard, False
        self.opening: list[Message] = []
        if snapshot is None:
            self.env, self.opening = problem.start(sandbox)
        else:
            self.env = problem.resume(snapshot, sandbox)

    def answer(self, reply: Message, *, well_formed: bool = True, last: bool = False) -> Step:
        """The episode ends, and is closed, unless the step has messages.

        `last` says that the model may write no more. So does a reply that is not well formed.
        """
        goes_on = False
        try:
            if not (well_formed or self.env.scores_malformed):
                return Step()
            step = self._checked(self.guard(self.env.step, reply))
            goes_on = bool(step.messages) and well_formed and not last
            return step if goes_on or not step.messages else Step()
        finally:
            if not goes_on:
                self.close()

    def snapshot(self) -> Content:
        return self.guard(self.env.snapshot)

    def close(self) -> None:
        if not self.ended:
            self.ended = True
            self.guard(self.env.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _checked(self, step: object) -> Step:
        env = self.env
        culprit = env.finish if isinstance(env, ToolEnv) else env.step
        if not isinstance(step, Step):
            wanted = "Step(reward=…) or Step(messages)"
            raise self.guard.wrong(culprit, f"returned {reprlib.repr(step)}, not {wanted},")
        if not are_messages(step.messages):
            what = f"returned a Step with the messages {reprlib.repr(step.messages)}"
            raise self.guard.wrong(culprit, f"{what}, not a tuple of Message,")
        return step


class CutShort(Exception):
    """A policy raises it with what it had written when its tokens ran out."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


def play(
    problem: Problem, policy: Policy, sandbox: SandboxConfig | None = None, *, pause: bool = False
) -> Generator[Step, None, None]:
    """The first messages, then each reply and what it brought. The last step has no messages.

    With `pause`, each turn is played by a new instance, from a snapshot that has been JSON.
    """
    session = Session(problem, sandbox)
    try:
        history, tools = session.opening, session.env.tools
        yield Step(tuple(history))
        for _ in range(MAX_TURNS):
            try:
                reply, whole = policy(history, tools), True
            except CutShort as cut:
                reply, whole = cut.reply, False
            yield Step((reply,))
            if pause:
                snapshot = json.loads(json.dumps(session.snapshot()))
                session.close()
                session = Session(problem, sandbox, snapshot)
            step = session.answer(reply, well_formed=whole)
            if problem.source.name == PROMPTS:
                (step,) = apply_rewards([problem], [PromptReply(problem.content, reply)])
            yield step
            if session.ended:
                return
            if step.fresh:
                history, tools = list(step.messages), session.env.tools
            else:
                history = [*history, reply, *step.messages]
    finally:
        session.close()
    raise UserError(f"an episode of {problem.source.name} did not end in {MAX_TURNS} turns")


def apply_rewards(
    problems: Sequence[Problem], attempts: Sequence[PromptReply], state: TrainerState | None = None
) -> list[ScoredStep]:
    """Calls each reward function once, on all the attempts at its own file's prompts."""
    batches: dict[str, list[int]] = defaultdict(list)
    for index, problem in enumerate(problems):
        batches[problem.source.model_dump_json()].append(index)
    scores: dict[int, ScoredStep] = {}
    for batch in batches.values():
        env, seconds = build(problems[batch[0]].source), problems[batch[0]].timeout_seconds
        assert isinstance(env, Prompts)
        own = env.score([attempts[index] for index in batch], seconds, state or TrainerState())
        scores.update(zip(batch, own, strict=True))
    return [scores[index] for index in range(len(problems))]


def final_reward(end: Step, judge: WorkScorer | None) -> float:
    """The verifier's part, and the judge's if there is one."""
    if end.judged and judge:
        return end.reward + end.judged.share * judge(end.judged)
    return end.unjudged


def script(turns: Sequence[Message]) -> Policy:
    """Plays the turns, and then says nothing."""
    left = iter(turns)
    return lambda history, tools: next(left, say(""))


def client_policy(model: LanguageModel) -> Policy:
    """OpenAI's API knows neither tools that are declared late nor images in a tool's result."""

    def speak(history: Sequence[Message], tools: Sequence[Tool]) -> Message:
        messages: list[Message] = []
        images: list[Image] = []
        for message, following in zip(history, [*history[1:], None], strict=True):
            if message.role == "tool" and not isinstance(message.content, str):
                images += [part for part in message.content if isinstance(part, Image)]
                messages.append(replace(message, content=message.text or "See the pictures."))
            elif not message.tools:
                messages.append(message)
            elif message.content:
                messages.append(Message("user", message.content))
            if images and not (following and following.role == "tool"):
                messages.append(Message("user", tuple(images)))
                images = []
        return model(messages, tools=[*tools, *(t for message in history for t in message.tools)])

    return speak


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
    effort: Effort | None


def demonstration(
    problem: Problem,
    rng: Random,
    sandbox: SandboxConfig | None = None,
    efforts: Sequence[Effort] = EFFORTS,
) -> Demonstration | None:
    """At one of the efforts, or without thinking if there are none. The verifier checks it.

    It ends where the history is first replaced, since later turns see another context. Published
    data sets have rows whose solution fails, so a file's is left out, where a generator's is a bug.
    """
    effort = rng.choice(efforts) if efforts else None
    (style,) = rng.choices(STYLES, STYLE_WEIGHTS[effort or "max"])
    with Session(problem, sandbox) as session:
        env, messages = session.env, list(session.opening)
        tools, replaced = env.tools, False
        if not (replies := session.guard(env.demonstrate, problem.content, style)):
            return None
        if not are_messages(replies):
            what = f"demonstrated {reprlib.repr(replies)}, not a list of Message,"
            raise session.guard.wrong(env.demonstrate, what)
        for reply in replies if effort else [replace(reply, thinking="") for reply in replies]:
            step = session.answer(reply)
            if not replaced:
                messages += [reply] if step.fresh else [reply, *step.messages]
            replaced |= step.fresh
            if session.ended:
                break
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
