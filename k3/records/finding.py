"""One measured result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`low` and `high` bound the 95% interval; `met` is None where there is no target."""

    stage: str
    measure: str
    value: float
    n: int
    low: float | None = None
    high: float | None = None
    percent: bool = False
    target: str = ""
    met: bool | None = None
