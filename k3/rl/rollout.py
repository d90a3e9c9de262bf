"""Plays episodes: the engine writes a turn, the environment answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from k3.chat import ChatFormat, Rendered
from k3.chat.pictures import patchify
from k3.config.tasks import Effort
from k3.envs import Problem, Task
from k3.infer import Completion, Engine, Request, Sampling
from k3.records.trajectory import Trajectory
from k3.seeds import derive


@dataclass(frozen=True)
class Assignment:
    task: Task
    problem: Problem
    effort: Effort


@dataclass(frozen=True)
class Player:
    engine: Engine
    chat: ChatFormat

    def play(
        self, assignments: Sequence[Assignment], seed: int, temperature: float = 1.0
    ) -> list[Trajectory]:
        """A batch plays to its end before the next starts, so that its turns find their cache."""
        trajectories = []
        for first in range(0, len(assignments), self.engine.batch_size):
            batch = assignments[first : first + self.engine.batch_size]
            episodes = [_Episode(assignment, self.chat) for assignment in batch]
            trajectories += [episode.trajectory for episode in episodes]
            turn = 0
            while episodes:
                stop = self.chat.tokenizer.end_of_msg
                sampling = Sampling(stop, temperature, derive(seed, first, turn))
                completions = self.engine.generate([e.request() for e in episodes], sampling)
                episodes = [e for e, c in zip(episodes, completions, strict=True) if e.take(c)]
                turn += 1
        return trajectories


class _Episode:
    def __init__(self, assignment: Assignment, chat: ChatFormat) -> None:
        self.chat = chat
        self.env, messages = assignment.problem.start()
        self.counts_all_output = assignment.task.domain != "general"
        self.allowance = assignment.task.config.max_tokens
        self.trajectory = Trajectory()
        self._show(chat.render(messages, tools=self.env.tools, effort=assignment.effort))

    def request(self) -> Request:
        return Request(self.trajectory.tokens, self.allowance, self.trajectory.pictures)

    def take(self, completion: Completion) -> bool:
        """Records a turn, and says whether the episode goes on. A malformed reply ends it."""
        trajectory, tokens = self.trajectory, completion.tokens
        reply = self.chat.parse(tokens)
        trajectory.add_sampled(tokens, completion.log_probs.tolist(), completion.version)
        trajectory.experts = completion.experts
        trajectory.parsed.append(reply.well_formed)
        trajectory.spent += len(tokens) if self.counts_all_output else reply.thinking_tokens
        trajectory.passes += completion.passes
        self.allowance -= len(tokens)
        if not reply.well_formed:
            return False
        step = self.env.step(reply.message)
        if not step.messages:
            trajectory.reward = step.reward
        elif self.allowance:
            self._show(self.chat.continuation(reply.message, step.messages))
            return True
        return False

    def _show(self, rendered: Rendered) -> None:
        self.trajectory.add_given(rendered.tokens)
        self.trajectory.pictures += map(patchify, rendered.pictures)
