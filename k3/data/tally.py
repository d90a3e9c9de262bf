"""What became of every record of a source."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from k3.data.clean.scrub import scrubbed
from k3.data.read.record import Broken
from k3.data.read.records import check_broken

Step = Literal[
    "read",
    "repair",
    "licence",
    "language",
    "heuristics",
    "quality",
    "rephrase",
    "fidelity",
    "length",
    "evaluation",
    "scrub",
    "duplicates",
    "sample",
]
STEPS: tuple[Step, ...] = get_args(Step)
EXAMPLES, EXCERPT = 3, 240


class Origin(NamedTuple):
    file: str
    """Within the source, so that a report does not depend on where the files lie."""
    line: int


class Example(NamedTuple):
    origin: Origin
    text: str
    note: str


@dataclass
class Tally:
    """Tallies add up to the same one in any order."""

    records: int = 0
    kept: int = 0
    """Counted where they are written, apart from the drops, so that a lost record shows."""
    dropped: Counter[tuple[Step, str]] = field(default_factory=Counter)
    changed: Counter[tuple[Step, str]] = field(default_factory=Counter)
    examples: dict[tuple[Step, str], list[Example]] = field(default_factory=dict)
    broken: list[tuple[Origin, Broken]] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)

    def drop(self, step: Step, reason: str, origin: Origin, text: str = "", note: str = "") -> None:
        self.dropped[step, reason] += 1
        shown = self.examples.setdefault((step, reason), [])
        if len(shown) < EXAMPLES or origin <= shown[-1].origin:
            # A report must not leak what the corpus was spared.
            example = Example(origin, scrubbed(text[:4096])[0][:EXCERPT], scrubbed(note)[0])
            shown[:] = sorted([*shown, example])[:EXAMPLES]

    def set_aside(self, broken: Broken, origin: Origin) -> None:
        self.broken.append((origin, broken))
        self.drop("read", broken.reason, origin, note=broken.detail)

    def change(self, step: Step, what: str, count: int = 1) -> None:
        self.changed[step, what] += count

    def add(self, other: "Tally") -> None:
        self.records += other.records
        self.kept += other.kept
        self.dropped += other.dropped
        self.changed += other.changed
        self.broken += other.broken
        for key, examples in other.examples.items():
            self.examples[key] = sorted([*self.examples.get(key, ()), *examples])[:EXAMPLES]

    def require_whole(self, source: str, max_broken: float) -> None:
        first = str(min(self.broken, key=lambda entry: entry[0])[1]) if self.broken else ""
        check_broken(source, len(self.broken), self.records, first, max_broken)

    def summary(self) -> str:
        reasons = (f"{count:,} {reason}" for (_, reason), count in self.dropped.most_common(4))
        return f"{self.records:,} records, of which were dropped: {', '.join(reasons) or 'none'}"
