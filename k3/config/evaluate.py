"""What is measured, and what a release must reach."""

from typing import Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from k3.config.inputs import Files
from k3.config.section import Section
from k3.config.tasks import Effort, EnvConfig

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
    """The effort of a conversation."""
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


class EvaluateConfig(Section):
    split: Literal["dev", "test"] = "test"
    """The held-out split; tune on `dev`."""
    problems: PositiveInt = 400
    """Problems of each domain."""
    documents: PositiveInt = 1000
    """Most held-out documents on which bits per byte are measured."""
    draft_problems: PositiveInt = 32
    """Problems of each domain on which the draft is measured."""
    pass_at_k: PassAtKConfig | None = PassAtKConfig()
    """The chance that one of k episodes succeeds; null leaves it out."""
    needle: NeedleConfig | None = NeedleConfig()
    """Retrieval by length and depth; null leaves it out."""
    benchmarks: dict[str, BenchmarkConfig | None] = {}
    """Standard benchmarks, by names of your choice; null drops an inherited one."""
    gates: tuple[Gate, ...] = ()
    """A release that fails one is registered, but not promoted."""

    @property
    def active_benchmarks(self) -> dict[str, BenchmarkConfig]:
        return {name: benchmark for name, benchmark in self.benchmarks.items() if benchmark}
