"""A model behind an OpenAI-compatible endpoint, as a candidate."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from k3.chat.openai import message_to_openai, tool_to_openai
from k3.config.client import LanguageModelConfig
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import Effort
from k3.envs import InfrastructureError
from k3.envs.play import CutShort, client_policy, final_reward, play
from k3.errors import UserError
from k3.eval.evaluator import EpisodeResult
from k3.infer.client import Endpoint, LanguageModelError, RequestRefused
from k3.records.message import Message, Tool
from k3.rl.judges import Judge, score_one
from k3.rl.rollout import ATTEMPTS, Assignment
from k3.seeds import derive

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Said:
    """A count is NaN if the endpoint does not report it."""

    message: Message
    prompt: float
    written: float
    thinking: float
    cut_short: bool


@dataclass(frozen=True)
class Remote:
    config: LanguageModelConfig
    efforts: Mapping[Effort, str]
    """What to send as `reasoning_effort`; for an effort that is left out, nothing is sent."""
    sandbox: SandboxConfig | None = None
    judge: Judge | None = None
    effort: Effort | None = None
    """What it is asked for on behalf of someone who names none."""

    @contextmanager
    def playing(self) -> Iterator[Self]:
        yield self

    def say(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        effort: Effort | None,
        **settings: Any,
    ) -> Said:
        request = {"model": self.config.model, "messages": [*map(message_to_openai, messages)]}
        if tools:
            settings["tools"] = [*map(tool_to_openai, tools)]
        if effort and effort in self.efforts:
            settings["reasoning_effort"] = self.efforts[effort]
        try:
            message, document = Endpoint(self.config).complete(request | settings)
        except RequestRefused as error:
            # To count it as a failure would pass the server's limits off as the model's score.
            raise UserError(f"the endpoint refused a request: {error}") from None
        return Said(
            message,
            _count(document, "usage", "prompt_tokens"),
            _count(document, "usage", "completion_tokens"),
            _count(document, "usage", "completion_tokens_details", "reasoning_tokens"),
            document["choices"][0].get("finish_reason") == "length",
        )

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Several at once. The first error ends those that have not begun."""
        with ThreadPoolExecutor(self.config.concurrency) as pool:
            return list(pool.map(work, items))

    def attempt(
        self, assignments: Sequence[Assignment], seed: int, temperature: float
    ) -> list[EpisodeResult]:
        def persist(index: int) -> EpisodeResult:
            for left in reversed(range(ATTEMPTS)):
                try:
                    return self._episode(assignments[index], derive(seed, index), temperature)
                except InfrastructureError as error:
                    if not left or isinstance(error, LanguageModelError):
                        raise
            raise AssertionError

        return self.each(persist, range(len(assignments)))

    def _episode(self, assignment: Assignment, seed: int, temperature: float) -> EpisodeResult:
        """As for a model of ours, all its turns share the domain's `max_tokens`."""
        turns: list[Said] = []
        messages: list[Message] = []

        def model(messages: Sequence[Message], *, tools: Sequence[Tool] = (), **_: Any) -> Message:
            used = sum(turn.written for turn in turns if not math.isnan(turn.written))
            if (left := assignment.task.config.max_tokens - int(used)) < 1:
                raise CutShort(Message("assistant"))
            own = derive(seed, len(turns)) % 2**31
            effort = assignment.effort
            said = self.say(
                messages, tools, effort, max_tokens=left, temperature=temperature, seed=own
            )
            turns.append(said)
            if said.cut_short:
                raise CutShort(said.message)
            return said.message

        with closing(play(assignment.problem, client_policy(model), self.sandbox)) as steps:
            for step in steps:
                messages += step.messages
        written = sum(turn.written for turn in turns)
        thinking = sum(turn.thinking for turn in turns)
        spent = thinking if assignment.task.budgets_thinking else written
        parsed = [not turn.cut_short for turn in turns]
        counts, rewards = (spent, written, turns[0].prompt), getattr(step, "rewards", {})
        reward = final_reward(step, partial(score_one, self.judge) if self.judge else None)
        return EpisodeResult(reward, *counts, parsed, messages, rewards)


def _count(value: object, *keys: str) -> float:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return float(value) if isinstance(value, int | float) else math.nan
