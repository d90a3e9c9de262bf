"""What an environment is."""

import copy
import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from random import Random
from typing import Any, ClassVar, Literal, Self

from k3.config.sandbox import SandboxConfig
from k3.errors import UserError
from k3.records.message import Message, Picture, Tool
from k3.sandbox import Sandbox, open_sandbox

SNAPSHOT_VERSION = 1

Content = dict[str, Any]
"""One problem, as JSON values."""

Style = Literal["short", "medium", "long"]
"""How much a demonstration thinks."""

# When the first word settles the style, RL has one choice among three to learn. Left to a series
# of choices between stopping and going on, a budget pushes all of them to the shortest.
OPENINGS: dict[Style, str] = {"short": "So ", "medium": "First ", "long": "Step by step: "}


@dataclass(frozen=True)
class Work:
    """What no verifier can score. A judge's score, from 0 to 1, times `share` joins the reward."""

    task: str
    text: str
    criteria: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()
    share: float = 1.0


@dataclass(frozen=True)
class Step:
    """Messages for the model to answer, or none and the episode's reward, from 0 to 1."""

    messages: tuple[Message, ...] = ()
    reward: float = 0.0
    judged: Work | None = None
    fresh: bool = False
    """The messages replace the whole history, and `Env.tools` is declared anew."""

    def __post_init__(self) -> None:
        if not 0 <= self.reward <= self.best <= 1:
            raise UserError(f"an environment's reward must be from 0 to 1, not {self.best}")
        if self.messages and self.best:
            raise UserError("an environment's Step has messages, or ends with a reward; not both")

    @property
    def best(self) -> float:
        """The reward if the judge, where there is one, gives full marks."""
        return self.reward + (self.judged.share if self.judged else 0)

    @property
    def unjudged(self) -> float:
        """The reward in a run that has no judge: the verifier's part counts for the whole."""
        if self.judged and self.judged.share == 1:
            raise UserError("only a judge can score this environment, and the recipe has none")
        return min(1.0, self.reward / (1 - self.judged.share)) if self.judged else self.reward


class Env(ABC):
    """A process builds an environment once, and each episode plays on a shallow copy.

    So `__init__` may do expensive work, and all that changes in an episode belongs in `state`, as
    JSON values, or in `sandbox`. `start` and `step` raise `InfrastructureError` when something
    other than the model fails; the episode is then restored from a snapshot, or dropped.
    """

    levels: ClassVar[int] = 1
    """With more than one, `__init__` takes `level`, from 1, the easiest."""
    needs_vision: ClassVar[bool] = False
    needs_judge: ClassVar[bool] = False
    """Its work cannot be scored at all without one."""
    full_marks = 1.0
    """What a reference solution must score."""
    proof_problems = 3
    """How many `k3 env check` plays at each level."""
    tools: tuple[Tool, ...] = ()
    """Read after `start`. A system message's `tools` adds more in mid-episode."""
    state: Content
    sandbox_config = SandboxConfig()
    """The site's."""
    _sandbox: Sandbox | None = None

    @abstractmethod
    def generate(self, rng: Random) -> Content: ...

    def identity(self, problem: Content) -> str:
        """What makes two problems the same. It decides the split."""
        return json.dumps(problem, sort_keys=True)

    @abstractmethod
    def prompt(self, problem: Content) -> list[Message]: ...

    def start(self, problem: Content) -> list[Message]:
        self.state = copy.deepcopy(problem)
        return self.prompt(problem)

    @abstractmethod
    def step(self, reply: Message) -> Step: ...

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        """The assistant's turns of an episode fit to learn from; none if there is no such."""
        return []

    def solve(self, problem: Content) -> list[Message]:
        """Turns that earn full marks, however they know the answer; none if it is not known."""
        return self.demonstrate(problem, "long")

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        """Ways to cheat, by name. `k3 env check` proves that each scores 0."""
        return {}

    def require(self) -> None:  # noqa: B027
        """Raises `UserError`, before any work starts, if this machine lacks what it needs."""

    @property
    def sandbox(self) -> Sandbox:
        """The episode's own: opened on first use, part of a snapshot, and closed with it."""
        if self._sandbox is None:
            self._sandbox = open_sandbox(self.sandbox_config)
        return self._sandbox

    def snapshot(self) -> Content:
        sandbox = self._sandbox.snapshot() if self._sandbox else None
        tools = [asdict(tool) for tool in self.tools] if "tools" in vars(self) else None
        state = copy.deepcopy(self.state)
        return {"version": SNAPSHOT_VERSION, "state": state, "sandbox": sandbox, "tools": tools}

    def restore(self, snapshot: Content) -> None:
        if (version := snapshot.get("version")) != SNAPSHOT_VERSION:
            raise UserError(f"this k3 reads episodes of version {SNAPSHOT_VERSION}, not {version}")
        self.close()
        self.state = copy.deepcopy(snapshot["state"])
        if snapshot["tools"] is not None:
            self.tools = tuple(Tool(**tool) for tool in snapshot["tools"])
        if snapshot["sandbox"] is not None:
            self.sandbox.restore(snapshot["sandbox"])

    def close(self) -> None:
        """Releases what the episode holds. Calling it again does nothing."""
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
