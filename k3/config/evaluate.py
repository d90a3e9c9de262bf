"""What is measured, and what a release must reach."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from k3.config.inputs import Files
from k3.config.rl import BudgetsConfig, JudgeConfig
from k3.config.section import Section
from k3.config.tasks import DomainConfig, Effort, EnvConfig

PARTS = ("text", "environments", "pass@k", "vision", "needle", "benchmarks")


class PassAtKConfig(Section):
    problems: PositiveInt = 32
    """Problems of each domain."""
    samples: int = Field(8, ge=1, le=1024)
    """Episodes of each problem. k takes this value and the powers of two below it."""


class NeedleConfig(Section):
    lines: tuple[int, ...] = Field((16, 32, 64), min_length=1)
    """The lengths of the log, in lines of 15 to 20 tokens; each from 16 to 400,000."""
    depths: int = Field(5, ge=2, le=101)
    """Places of the needle, evenly spaced from the first line to the last."""
    samples: PositiveInt = 8
    """Logs for each length and depth."""
    method: Literal["completion", "chat"] = "completion"
    """Whether the model completes the needle's line, as a base model can, or is asked for it."""

    @model_validator(mode="after")
    def _lengths_are_possible(self) -> Self:
        if not all(16 <= lines <= 400_000 for lines in self.lines):
            raise ValueError("lines must be from 16 to 400000")
        if len(set(self.lines)) < len(self.lines):
            raise ValueError("lines names a length twice")
        return self


class BenchmarkConfig(Section):
    task: str | None = Field(None, min_length=1)
    """A task, a group or a tag of `lm-eval`."""
    env: EnvConfig | None = None
    """In place of `task`: an environment, played on every problem of its `file`."""
    limit: PositiveInt | None = None
    """At most this many problems; of a group, from each of its tasks."""
    chance: float | None = Field(None, ge=0, lt=1)
    """What guessing scores. Benchmarks that give it make up the centred mean."""
    effort: Effort = "max"
    """The effort of a conversation, where the recipe has efforts."""
    max_tokens: PositiveInt = 1024
    """Most tokens that the model may write in a conversation, thinking included."""
    chat: bool = False
    """Of a task: whether its prompt is a conversation, and not plain text."""
    shots: NonNegativeInt | None = None
    """Of a task: examples in the prompt; null takes the task's own number."""
    metric: str | None = Field(None, min_length=1)
    """Of a task: such as `acc_norm` or `exact_match,flexible-extract`; null takes its first."""
    window: int = Field(2048, ge=2)
    """Of a task that scores whole documents: the tokens that are read together."""
    files: dict[str, Files] = {}
    """Of a task: its records, by split, in place of its data set on the Hub."""
    dataset: Files | None = None
    """Of a task or a group: a local copy of its data set's repository."""
    folder: Files | None = None
    """Your own task definitions, in place of those that come with `lm-eval`."""
    options: dict[str, JsonValue] = {}
    """Keys of the task's definition to replace, such as `doc_to_text`."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.task is None) == (self.env is None):
            raise ValueError("give either task or env")
        if self.files and self.dataset:
            raise ValueError("give either files or dataset")
        if self.env and not self.env.file:
            raise ValueError("env needs a file of problems")
        for key in ("chat", "shots", "metric", "window", "files", "dataset", "folder", "options"):
            if self.env and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} belongs with task, not with env")
        return self


class Gate(Section):
    score: str = Field(min_length=1)
    """A score's key, such as `success/general/max`."""
    at_least: float | None = None
    """A share is written as a fraction."""
    at_most: float | None = None
    """Likewise."""
    confident: bool = False
    """Whether the whole 95% interval must lie within the bounds, and not only the value."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least or at_most")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most")
        return self


class TargetConfig(Section):
    score: str = Field(min_length=1)
    """A score's key, in which `*` stands for any part of a name: `rl-*/gain/success/*/greedy`."""
    at_least: float | str | None = None
    """A number, with a share as a fraction; or another score's key, whose `*` repeat these."""
    above: float | str | None = None
    """Likewise."""
    at_most: float | str | None = None
    """Likewise."""
    below: float | str | None = None
    """Likewise."""

    @property
    def bounds(self) -> dict[str, float | str]:
        given = {">=": self.at_least, ">": self.above, "<=": self.at_most, "<": self.below}
        return {relation: bound for relation, bound in given.items() if bound is not None}

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if not self.bounds:
            raise ValueError("give at_least, above, at_most or below")
        for bound in self.bounds.values():
            if isinstance(bound, str) and bound.count("*") > self.score.count("*"):
                raise ValueError(f"`{bound}` has more `*` than `{self.score}` can fill")
        return self


class ControlsConfig(Section):
    average: bool = False
    """Adds the stage `average`, the mean of the specialists' weights, beside the student."""
    more_sft: dict[str, PositiveInt] = {}
    """By domain, steps of SFT on its demonstrations, from where its specialist started."""


class EvaluateConfig(Section):
    split: Literal["dev", "test"] = "test"
    """The held-out split; tune on `dev`."""
    problems: PositiveInt = 400
    """Problems of each domain; with a `base`, 200."""
    sampled: bool = True
    """Beside greedy success, measures it at temperature 1 and each effort; with a `base`, false."""
    documents: PositiveInt = 1000
    """Most held-out documents on which bits per byte are measured."""
    text: Files | None = None
    """Ordinary text, on which the release's loss is set beside the `base`'s; null takes the prose
    of Python's language reference."""
    text_tokens: PositiveInt = 8192
    """About how much of that text is read."""
    draft_problems: PositiveInt = 32
    """Problems of each domain on which MXFP4 and the draft are measured."""
    pass_at_k: PassAtKConfig | None = PassAtKConfig()
    """The chance that one of k episodes succeeds; null, as with a `base`, leaves it out."""
    needle: NeedleConfig | None = NeedleConfig()
    """Retrieval by length and depth; null, as with a `base`, leaves it out."""
    benchmarks: dict[str, BenchmarkConfig | None] = {}
    """Standard benchmarks, by names of your choice; null drops an inherited one."""
    controls: ControlsConfig = ControlsConfig()
    """Cheaper ways to the same end, trained and scored beside the recipe's own."""
    targets: tuple[TargetConfig, ...] = ()
    """What this recipe is expected to reach. They stop nothing, and `extends` leaves them."""
    gates: tuple[Gate, ...] = ()
    """A release that fails one is registered, but not promoted."""

    @property
    def active_benchmarks(self) -> dict[str, BenchmarkConfig]:
        return {name: benchmark for name, benchmark in self.benchmarks.items() if benchmark}


BASE_DEFAULTS: dict[str, Any] = dict(problems=200, sampled=False, pass_at_k=None, needle=None)  # noqa: C408
"""For a published model, whose every token costs more."""


class ModelStage(Section):
    """A stage that makes a model."""

    name: str
    kind: str
    """A row of `k3.pipeline.graph.SPECS`."""
    start: str | None = None
    """The stage whose model it started from."""
    domain: str | None = None
    """Of a stage that trains on one domain only."""
    effort: Effort | None = None
    budget: float | None = None
    """A specialist's multiple of each problem's base budget."""


class EvaluateSettings(Section):
    """What the `evaluate` stage reads. Each of `models` is a parent, under its own name."""

    config: EvaluateConfig
    models: tuple[ModelStage, ...]
    """Parents first."""
    released: str
    tasks: Mapping[str, DomainConfig] = {}
    efforts: tuple[Effort, ...] = ()
    judge: JudgeConfig | None = None
    budgets: BudgetsConfig | None = None
    unroll: int = 0
    """Tokens that the draft proposes."""
    context: int | None = None
    """That of pretraining's last phase."""
