"""A function to write or to repair."""

from dataclasses import dataclass
from functools import cached_property

from k3.envs.coding.caller import call_all


@dataclass(frozen=True)
class Spec:
    name: str
    statement: str
    modules: dict[str, str]
    """The solution. A module uses only those before it, and the last defines the function.

    Every loop runs over a finite sequence or uses up its input, so that it still ends when one
    token is changed.
    """
    shown: tuple[str, ...]
    """Calls, as Python."""
    quick: tuple[str, ...]
    """Hidden calls."""
    large: tuple[str, ...] = ()
    """Hidden calls that only an efficient solution finishes."""

    @property
    def solution(self) -> str:
        return "\n\n".join(self.modules.values())

    @property
    def hidden(self) -> tuple[str, ...]:
        return self.quick + self.large

    @cached_property
    def expected(self) -> tuple[str, ...]:
        return tuple(call_all(self.solution, self.hidden))

    @cached_property
    def examples(self) -> dict[str, str]:
        return dict(zip(self.shown, call_all(self.solution, self.shown), strict=True))
