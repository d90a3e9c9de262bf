"""Measured results, as the `evaluate` stage and `k3 eval --json` write them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from k3.errors import UserError

RESULTS_FILE = "results.json"
RESULTS_VERSION = 1

Subject = Literal["sft", "specialist", "student"]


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
    """By which a gate or a target names it. That of an ancestor starts with its stage's name."""

    COLUMNS: ClassVar = ("stage", "measure", "value", "95% interval", "n", "target", "met")

    def number(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else f"{value:.4g}"

    @property
    def interval(self) -> str:
        return " to ".join(self.number(end) for end in (self.low, self.high) if end is not None)

    def cells(self) -> tuple[str, ...]:
        met = "" if self.met is None else "yes" if self.met else "NO"
        measured = (self.number(self.value), self.interval, f"{self.n:,}")
        return self.stage, self.measure, *measured, self.target, met


def findings_table(findings: Sequence[Finding]) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The head and the rows, with columns for targets only if there are any."""
    end = None if any(finding.target for finding in findings) else -2
    return Finding.COLUMNS[:end], [finding.cells()[:end] for finding in findings]


def metric_name(finding: Finding) -> str:
    return f"{finding.stage}/{re.sub(r'[^a-z0-9]+', '_', finding.measure.lower()).strip('_')}"


@dataclass(frozen=True)
class Gain:
    """One score of a stage's model, beside that of another model on the same problems."""

    stage: str
    over: str
    """The stage that it started from, or its control."""
    name: str
    """A domain or a benchmark, or `repeats` or `text loss`."""
    before: Finding
    after: Finding
    difference: Finding
    control: bool = False
    lower_is_better: bool = False

    COLUMNS: ClassVar = ("of", "before", "after", "difference", "95% interval", "n")

    def cells(self) -> tuple[str, ...]:
        ends = (own.number(own.value) for own in (self.before, self.after))
        _, _, change, interval, n, *_ = self.difference.cells()
        return self.name, *ends, change if change.startswith("-") else f"+{change}", interval, n

    @property
    def direction(self) -> int:
        """1 if better and −1 if worse, with 95% confidence; 0 if the problems cannot tell."""
        low, high = self.difference.low, self.difference.high
        rise = 0 if low is None or high is None else (low > 0) - (high < 0)
        return -rise if self.lower_is_better else rise


@dataclass(frozen=True)
class Score:
    """One model in one domain at one effort, sampled.

    `specialist` is that domain's and effort's own, `sft` the model that it started from, and
    `student` the release.
    """

    subject: Subject
    domain: str
    effort: str
    success: Finding
    tokens: Finding


@dataclass(frozen=True)
class NeedleCell:
    tokens: int
    """The length of the text that hides the needle."""
    depth: float
    """Where the needle lies: 0 is the start of the text, and 1 its end."""
    found: Finding


@dataclass(frozen=True)
class Mix:
    """What one sublayer reads through AttnRes, as a mean over held-out tokens."""

    reader: str
    weights: tuple[float, ...]
    """Of the embedding, each finished block and last the open block. They add up to 1."""


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    """With tool calls written out, and `[picture]` for an image."""
    thinking: str = ""


@dataclass(frozen=True)
class Transcript:
    domain: str
    env: str
    effort: str
    reward: float
    tokens: int
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class Verdict:
    gate: str
    """Such as `success/general/max >= 0.7`."""
    value: float | None
    """What was held against the bound; None if it could not be measured, which fails the gate."""
    passed: bool

    @property
    def measured(self) -> str:
        return "not measured" if self.value is None else f"{self.value:.4g}"


@dataclass(frozen=True)
class Results:
    """Any part may be empty: a workflow that starts in the middle has fewer models to measure."""

    findings: tuple[Finding, ...] = ()
    """The table. Quantization's loss is in the rows of the stage `quantize`."""
    scores: tuple[Score, ...] = ()
    needle: tuple[NeedleCell, ...] = ()
    acceptance: tuple[Finding, ...] = ()
    """For each guess of the draft, from the first: how often it stood, if those before it did."""
    mixes: tuple[Mix, ...] = ()
    expert_loads: tuple[tuple[float, ...], ...] = ()
    """[MoE layers, experts]: the held-out tokens that the base model sends to each."""
    transcripts: tuple[Transcript, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    gains: tuple[Gain, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the release may be promoted."""
        return all(verdict.passed for verdict in self.verdicts)

    def dumps(self, **more: object) -> bytes:
        return to_json({"version": RESULTS_VERSION, **vars(self), **more}, inf_nan_mode="strings")

    @classmethod
    def loads(cls, raw: bytes, origin: object = RESULTS_FILE) -> Self:
        try:
            document = json.loads(raw)
            version = document.get("version") if isinstance(document, dict) else None
            if version != RESULTS_VERSION:
                raise UserError(
                    f"{origin}: this k3 reads results of version {RESULTS_VERSION}, not {version}"
                )
            return TypeAdapter(cls).validate_python(document)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise UserError(f"{origin}: {place}: {first['msg']}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: not JSON: {error}") from None
