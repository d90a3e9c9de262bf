"""A conversation, before it becomes tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, eq=False)
class Image:
    """A still image or a clip at its original size. `frames: [frames, height, width, 3 or 4]`."""

    frames: NDArray[np.uint8]


Picture = Image
"""Its name in the first release."""


@dataclass(frozen=True)
class Tool:
    """`declared_as` is the JSON that a user wrote, if any: the model is shown exactly that."""

    name: str
    description: str
    parameters: dict[str, Any]
    declared_as: dict[str, Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is a string only when it is not a JSON object."""

    name: str
    arguments: dict[str, Any] | str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """A system message may declare `tools` that become available from there on."""

    role: Role
    content: str | tuple[str | Image, ...] = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    tool_call_id: str | None = None
    tools: tuple[Tool, ...] = ()

    @property
    def images(self) -> list[Image]:
        parts = () if isinstance(self.content, str) else self.content
        return [part for part in parts if isinstance(part, Image)]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part for part in self.content if isinstance(part, str))
