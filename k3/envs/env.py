"""What an environment is."""

import copy
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Literal

from k3.errors import UserError
from k3.records.message import Message, Tool

Content = dict[str, Any]
"""One problem, as JSON values."""

Style = Literal["short", "medium", "long"]
"""How much a demonstration thinks."""

# When the first word settles the style, RL has one choice among three to learn. Left to a series
# of choices between stopping and going on, a budget pushes all of them to the shortest.
OPENINGS: dict[Style, str] = {"short": "So ", "medium": "First ", "long": "Step by step: "}


@dataclass(frozen=True)
class Step:
    """Messages for the model to answer, or none and the episode's reward, from 0 to 1."""

    messages: tuple[Message, ...] = ()
    reward: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.reward <= 1:
            raise UserError(f"an environment's reward must be from 0 to 1, not {self.reward}")
        if self.messages and self.reward:
            raise UserError("an environment's Step has messages, or ends with a reward; not both")


class Env(ABC):
    """An instance plays one episode, and keeps all that it must remember in `state`."""

    tools: ClassVar[tuple[Tool, ...]] = ()
    needs_vision: ClassVar[bool] = False
    state: Content

    @abstractmethod
    def generate(self, rng: Random) -> Content: ...

    def identity(self, problem: Content) -> str:
        """What makes two problems the same. It decides the split."""
        return json.dumps(problem, sort_keys=True)

    @abstractmethod
    def prompt(self, problem: Content) -> list[Message]: ...

    @abstractmethod
    def step(self, reply: Message) -> Step: ...

    @abstractmethod
    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        """The assistant's turns of an episode that earns the full reward."""

    def start(self, problem: Content) -> list[Message]:
        self.restore(problem)
        return self.prompt(problem)

    def snapshot(self) -> Content:
        return copy.deepcopy(self.state)

    def restore(self, snapshot: Content) -> None:
        self.state = copy.deepcopy(snapshot)
