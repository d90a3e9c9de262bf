"""Rejection sampling: the episodes that their verifier accepts, as conversations for SFT."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from k3.chat import message_to_openai, tool_to_openai
from k3.config.tasks import Effort
from k3.envs import Problem, Task
from k3.records.trajectory import Segment
from k3.rl.episode import Assignment, Episode
from k3.rl.rollout import Player


@dataclass(frozen=True)
class Selection:
    samples: int
    """Episodes for each problem."""
    keep: int
    """Most that are kept of them, the best first."""
    min_reward: float
    temperature: float


@dataclass(frozen=True)
class Harvest:
    kept: list[Episode]
    accepted: int
    masked: int


def harvest(
    player: Player,
    task: Task,
    problems: Sequence[Problem],
    effort: Effort,
    selection: Selection,
    seed: int,
) -> Iterator[Harvest]:
    """One for each problem. Among equals the first is kept, so that lengths stay as sampled."""
    k = selection.samples
    assignments = [Assignment(task, problem, effort) for problem in problems for _ in range(k)]
    played = player.episodes(assignments, seed, selection.temperature)
    for first in range(0, len(played), k):
        scored = [e for e in played[first : first + k] if not e.trajectory.failure]
        good = [e for e in scored if e.trajectory.reward >= selection.min_reward]
        good.sort(key=lambda episode: -episode.trajectory.reward)
        distinct = {tuple(episode.trajectory.tokens): episode for episode in good}
        yield Harvest(list(distinct.values())[: selection.keep], len(good), k - len(scored))


def records(episode: Episode) -> list[dict[str, Any]]:
    """In OpenAI's form, one for each context that the episode had."""
    about = {
        "reasoning_effort": episode.assignment.effort,
        "env": episode.assignment.problem.source.name,
        "reward": episode.trajectory.reward,
    }
    return [_conversation(segment) | about for segment in episode.trajectory.segments]


def _conversation(segment: Segment) -> dict[str, Any]:
    messages = [message_to_openai(message) for message in segment.messages]
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place not in segment.replies:
            message["weight"] = 0
    tools = [tool_to_openai(tool) for tool in segment.tools]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}
