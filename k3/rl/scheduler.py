"""Keeps the engine busy while environments answer.

Time is counted in the engine's passes, never by a clock. An environment's answer is read a fixed
number of passes after it was asked, so what is sampled does not depend on where environments run
or on how fast they are.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from k3.chat import ChatFormat
from k3.envs import InfrastructureError
from k3.errors import UserError
from k3.infer import Engine, Sampling
from k3.rl.episode import Episode
from k3.rl.hosts import Answer, Host, Hosts

FULL = 0.9
"""The cache pressure from which no further episode is let in."""


@dataclass(frozen=True)
class _Question:
    episode: Episode
    answer: Future[Answer]
    due: int


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        chat: ChatFormat,
        hosts: Hosts,
        temperature: float,
        tool_passes: int | None,
    ) -> None:
        """With `tool_passes` None, an answer is read as soon as it comes."""
        self.engine, self.chat, self.hosts, self.tool_passes = engine, chat, hosts, tool_passes
        self._sampling = Sampling(chat.tokenizer.end_of_msg, temperature)
        self._passes = self._version = 0
        self._unstarted: deque[list[Episode]] = deque()
        self._outside: deque[Episode] = deque()
        """Ready to sample, and not in the engine's cache yet."""
        self._decoding: dict[int, Episode] = {}
        self._asked: list[_Question] = []
        self._starting = 0

    def play(self, groups: Iterable[Sequence[Episode]], version: int = 0) -> Iterator[Episode]:
        """Yields episodes as they end. To stop early, leave the loop and `pause`.

        Those under way go first. A group starts together, so that its prompt is read once.
        """
        self._passes, self._version = 0, version
        asked = {question.episode for question in self._asked}
        for group in groups:
            waiting = [e for e in group if not e.done and e not in asked]
            self._outside += [e for e in waiting if e.started]
            if unstarted := [e for e in waiting if not e.started]:
                self._unstarted.append(unstarted)
        while self._unstarted or self._outside or self._decoding or self._asked:
            self._start()
            ended = []
            for episode in self._answered():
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

    def _start(self) -> None:
        while self._unstarted and not self._outside:
            rows = len(self._decoding) + self._starting
            if rows and rows + len(self._unstarted[0]) > self.engine.batch_size:
                break
            for episode in self._unstarted.popleft():
                self._starting += 1
                self._ask(Host.start, episode, episode.assignment.problem)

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
            self._ask(Host.end, episode)

    def _decode(self) -> None:
        for ticket, completion in self.engine.step().items():
            episode = self._decoding.pop(ticket)
            episode.take(completion, self._version)
            if reply := episode.reply(self.chat):
                self._ask(Host.step, episode, reply, not episode.allowance)
            else:
                self._ask(Host.end, episode)
        self._passes += 1

    def _ask(self, method: Callable[..., Answer], episode: Episode, *arguments: Any) -> None:
        due = self._passes + (self.tool_passes or 0)
        self._asked.append(_Question(episode, self.hosts(method, episode.seed, *arguments), due))

    def _answered(self) -> list[Episode]:
        idle = bool(self._asked) and not (self._decoding or self._outside)
        if self.tool_passes is None:
            if idle:
                wait([question.answer for question in self._asked], return_when=FIRST_COMPLETED)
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
