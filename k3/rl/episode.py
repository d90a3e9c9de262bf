"""Episodes in play: what the engine wrote and the environment answered, with the engine kept busy.

Time is counted in the engine's passes, never by a clock. An environment's answer is read a fixed
number of passes after it was asked, so what is sampled does not depend on where environments run
or on how fast they are.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from k3.chat import Renderer
from k3.chat.images import patchify
from k3.config.tasks import Effort
from k3.envs import Content, InfrastructureError, Problem, Step, Task, Work
from k3.envs.play import apply_rewards
from k3.envs.prompts import PromptReply, TrainerState
from k3.envs.task import PROMPTS
from k3.errors import UserError
from k3.infer.engine import Completion, Engine, Request, Sampling
from k3.records.batch import Segment, Trajectory
from k3.records.message import Message
from k3.rl.hosts import Answer, EnvHost, Hosts
from k3.seeds import derive

FULL = 0.9
"""The cache pressure from which no further episode is let in."""


@dataclass(frozen=True)
class Assignment:
    task: Task
    problem: Problem
    effort: Effort | None


@dataclass(eq=False)
class Episode:
    assignment: Assignment
    seed: int
    """Also its key among the open episodes."""
    trajectory: Trajectory = field(default_factory=Trajectory)
    written: int = 0
    """Tokens sampled so far, in all turns."""
    in_turn: int = 0
    """Those of them that belong to a reply which a pause cut short."""
    work: Work | None = None
    """What it ended with, if that is for a judge to score."""
    done: bool = False
    snapshot: Content | None = None
    """Its environment, as of the last time that it was saved."""

    @property
    def started(self) -> bool:
        return bool(self.trajectory.segments)

    @property
    def under_way(self) -> bool:
        return self.started and not self.done

    @property
    def allowance(self) -> int:
        return self.assignment.task.config.max_tokens - self.written

    def request(self) -> Request:
        segments = self.trajectory.segments
        # The sampler's noise goes by position, and positions start again in each segment.
        seed = derive(self.seed, len(segments))
        return Request(segments[-1].tokens, self.allowance, segments[-1].pictures, seed)

    def take(self, completion: Completion, version: int) -> None:
        """Records a reply, or a part of one."""
        if not completion.tokens:
            return
        trajectory, log_probs = self.trajectory, completion.log_probs
        trajectory.segments[-1].add_sampled(completion.tokens, log_probs.tolist(), version)
        if completion.experts is not None:
            trajectory.segments[-1].add_experts(completion.experts)
        trajectory.passes += completion.passes
        # −log p of a sampled token is an unbiased estimate of the entropy where it was drawn.
        entropies = -log_probs if completion.entropies is None else completion.entropies
        trajectory.entropy += float(entropies.sum())
        self.written += len(completion.tokens)
        self.in_turn += len(completion.tokens)

    def reply(self, chat: Renderer) -> tuple[Message, bool]:
        """Ends the turn. Returns its message, and whether that is well formed."""
        trajectory, segment = self.trajectory, self.trajectory.segments[-1]
        reply = chat.parse(
            segment.tokens[len(segment.tokens) - self.in_turn :], tools=segment.tools
        )
        thinking_only = self.assignment.task.budgets_thinking
        trajectory.spent += reply.thinking_tokens if thinking_only else self.in_turn
        trajectory.parsed.append(reply.well_formed)
        segment.replies.append(len(segment.messages))
        segment.messages.append(reply.message)
        self.in_turn = 0
        return reply.message, reply.well_formed

    def attempt(self) -> PromptReply:
        """Its one reply, for reward functions."""
        (segment,), assignment = self.trajectory.segments, self.assignment
        tokens = segment.tokens[len(segment.tokens) - self.written :]
        reply = segment.messages[-1]
        return PromptReply(assignment.problem.content, reply, tokens, assignment.effort is None)

    def hear(self, answer: Answer, chat: Renderer) -> None:
        step, segments = answer.step, self.trajectory.segments
        if not step.messages:
            self.trajectory.reward, self.work, self.done = step.reward, step.judged, True
            return
        if step.fresh:
            segments.append(Segment(tools=answer.tools))
            rendered = chat.render(step.messages, tools=answer.tools, effort=self.assignment.effort)
        else:
            rendered = chat.continuation(
                segments[-1].messages[-1], step.messages, tools=segments[-1].tools
            )
        segments[-1].messages += step.messages
        segments[-1].add_given(rendered.tokens)
        segments[-1].pictures += map(patchify, rendered.images)

    def credit(self, mark: float | None) -> None:
        """Adds the judge's part to the reward. None says that the judge failed."""
        assert self.work
        if mark is None:
            self.mask("the judge gave no verdict")
        else:
            self.trajectory.reward += self.work.share * mark

    def credit_unjudged(self) -> None:
        self.trajectory.reward = Step(reward=self.trajectory.reward, judged=self.work).unjudged

    def mask(self, failure: str) -> None:
        self.trajectory.failure, self.trajectory.reward = failure, float("nan")
        self.work, self.done = None, True


def score_rewards(episodes: Iterable[Episode], state: TrainerState | None = None) -> None:
    """Gives ended episodes their reward functions' values, if their domains have such."""
    own = [
        episode
        for episode in episodes
        if episode.assignment.problem.source.name == PROMPTS and not episode.trajectory.failure
    ]
    try:
        problems = [episode.assignment.problem for episode in own]
        scores = apply_rewards(problems, [episode.attempt() for episode in own], state)
    except InfrastructureError as error:
        for episode in own:
            episode.mask(str(error) or type(error).__name__)
        return
    for episode, score in zip(own, scores, strict=True):
        trajectory = episode.trajectory
        trajectory.reward = score.reward
        trajectory.rewards, trajectory.logged = score.rewards, score.logged
        if math.isnan(score.reward):
            episode.mask("every reward function returned None")


@dataclass(frozen=True)
class _Question:
    episode: Episode
    answer: Future[Answer]
    due: int


class RolloutScheduler:
    def __init__(
        self,
        engine: Engine,
        chat: Renderer,
        hosts: Hosts,
        temperature: float,
        tool_passes: int | None,
    ) -> None:
        """With `tool_passes` None, an answer is read as soon as it comes."""
        self.engine, self.chat, self.hosts, self.tool_passes = engine, chat, hosts, tool_passes
        self._sampling = Sampling(chat.stop_ids, temperature)
        self._passes = self._version = 0
        self._unstarted: deque[list[Episode]] = deque()
        self._outside: deque[Episode] = deque()
        """Ready to sample, and not in the engine's cache yet."""
        self._decoding: dict[int, Episode] = {}
        self._asked: list[_Question] = []
        self._starting = 0
        self.idle_seconds = 0.0
        """Without `tool_passes`: the time with nothing to decode, spent waiting for an answer."""

    @property
    def busy(self) -> bool:
        return bool(self._unstarted or self._outside or self._decoding or self._asked)

    def play(self, groups: Iterable[Sequence[Episode]], version: int = 0) -> Iterator[Episode]:
        """Yields episodes as they end. To stop early, leave the loop and `pause`."""
        self._passes = 0
        self.add(groups, version)
        while self.busy:
            yield from self.advance()

    def add(self, groups: Iterable[Sequence[Episode]], version: int) -> None:
        """Those under way go first. A group starts together, so that its prompt is read once."""
        self._version = version
        asked = {question.episode for question in self._asked}
        for group in groups:
            waiting = [e for e in group if not e.done and e not in asked]
            self._outside += [e for e in waiting if e.started]
            if unstarted := [e for e in waiting if not e.started]:
                self._unstarted.append(unstarted)

    def advance(self, interrupt: Future[Any] | None = None) -> Iterator[Episode]:
        """One pass of the engine, before which it yields the episodes that have ended.

        With nothing to decode it waits for an answer, or without `tool_passes` for `interrupt`.
        """
        self._start()
        ended = []
        for episode in self._answered(interrupt):
            if episode.done:
                ended.append(episode)
            elif episode.written:
                self._submit(episode)
            else:
                self._outside.append(episode)
        yield from ended
        while self._outside and self._has_room():
            self._submit(self._outside.popleft())
        if self._decoding:
            self._decode()

    def pause(self) -> None:
        """Empties the engine. Environments go on with what they were asked, during the update."""
        for episode, completion in zip(
            self._decoding.values(), self.engine.pause(list(self._decoding)), strict=True
        ):
            episode.take(completion, self._version)
        for queue in (self._decoding, self._outside, self._unstarted):
            queue.clear()

    def settle(self) -> None:
        """After a pause, waits for every answer."""
        asked, self._asked = self._asked, []
        for question in asked:
            self._hear(question)

    def snapshot(self, episodes: Iterable[Episode]) -> None:
        """After a pause, gives each episode under way its environment's state."""
        self.settle()
        asked = {e: self.hosts(EnvHost.snapshot, e.seed) for e in episodes if e.under_way}
        for episode, snapshot in asked.items():
            try:
                episode.snapshot = snapshot.result()
            except InfrastructureError as error:
                episode.mask(str(error))
                self.hosts(EnvHost.end, episode.seed)

    def resume(self, episodes: Iterable[Episode]) -> None:
        """Opens their environments from their snapshots."""
        asked = {
            e: self.hosts(EnvHost.resume, e.seed, e.assignment.problem, e.snapshot)
            for e in episodes
            if e.under_way
        }
        for episode, resumed in asked.items():
            try:
                resumed.result()
            except InfrastructureError as error:
                episode.mask(str(error))

    def _start(self) -> None:
        while self._unstarted and not self._outside:
            rows = len(self._decoding) + self._starting
            if rows and rows + len(self._unstarted[0]) > self.engine.batch_size:
                break
            for episode in self._unstarted.popleft():
                self._starting += 1
                self._ask(EnvHost.start, episode, episode.assignment.problem)

    def _has_room(self) -> bool:
        """Episodes that wait for a tool will be back, and should find their prefix in the cache."""
        decoding, away = len(self._decoding), len(self._asked) - self._starting
        return not decoding or self.engine.pressure * (decoding + away) / decoding < FULL

    def _submit(self, episode: Episode) -> None:
        try:
            self._decoding[self.engine.submit(episode.request(), self._sampling)] = episode
        except UserError as error:
            if not episode.written:
                raise
            # One episode that outgrows the site's cache must not end the stage, again and again.
            episode.mask(str(error))
            self._ask(EnvHost.end, episode)

    def _decode(self) -> None:
        for ticket, completion in self.engine.step().items():
            episode = self._decoding.pop(ticket)
            episode.take(completion, self._version)
            self._ask(EnvHost.step, episode, *episode.reply(self.chat), not episode.allowance)
        self._passes += 1

    def _ask(self, method: Callable[..., Answer], episode: Episode, *arguments: Any) -> None:
        due = self._passes + (self.tool_passes or 0)
        self._asked.append(_Question(episode, self.hosts(method, episode.seed, *arguments), due))

    def _answered(self, interrupt: Future[Any] | None) -> list[Episode]:
        idle = bool(self._asked) and not (self._decoding or self._outside)
        if self.tool_passes is None:
            if idle:
                awaited, started = [question.answer for question in self._asked], time.monotonic()
                wait([*awaited, interrupt] if interrupt else awaited, return_when=FIRST_COMPLETED)
                self.idle_seconds += time.monotonic() - started
            ready = [question.answer.done() for question in self._asked]
        else:
            if idle:
                self._passes = max(self._passes, self._asked[0].due)
            ready = [question.due <= self._passes for question in self._asked]
        pairs = list(zip(self._asked, ready, strict=True))
        self._asked = [question for question, due in pairs if not due]
        return [self._hear(question) for question, due in pairs if due]

    def _hear(self, question: _Question) -> Episode:
        episode = question.episode
        self._starting -= not episode.started
        try:
            answer = question.answer.result()
        except InfrastructureError as error:
            episode.mask(str(error) or type(error).__name__)
        else:
            if not episode.done:
                episode.hear(answer, self.chat)
        return episode
