"""One measured result."""

import re
from dataclasses import dataclass
from typing import ClassVar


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
    key: str = ""
    """By which a gate names it; empty for what describes only an ancestor of the release."""

    COLUMNS: ClassVar = ("stage", "measure", "value", "95% interval", "n", "target", "met")

    def cells(self) -> tuple[str, ...]:
        def number(value: float) -> str:
            return f"{value:.1%}" if self.percent else f"{value:.4g}"

        interval = " to ".join(number(end) for end in (self.low, self.high) if end is not None)
        met = "" if self.met is None else "yes" if self.met else "NO"
        measured = (number(self.value), interval, f"{self.n:,}")
        return self.stage, self.measure, *measured, self.target, met


def metric_name(finding: Finding) -> str:
    return f"{finding.stage}/{re.sub(r'[^a-z0-9]+', '_', finding.measure.lower()).strip('_')}"
