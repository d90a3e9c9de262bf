"""What an artifact is, how it was made, and what became of its stage in a run."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

# What an artifact is and how it was made: the unit of caching and of lineage.


class Record(BaseModel):
    """JSON has no NaN or infinity, so such metrics are written as strings and read back."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Identity(Record):
    """The two digests that, with those of its parents, make a stage's key."""

    settings: str
    """Of the stage's name, slice of the recipe, seed and precision, and of the user's files."""
    source: str
    """Of the code that the stage computes with."""


class Manifest(Record):
    version: Literal[1] = 1
    stage: str
    key: str
    identity: Identity
    parents: dict[str, str]
    """The parents' addresses, by role."""
    config: dict[str, JsonValue]
    seed: int
    precision: str
    kernels: str | None
    """The kernels that ran; None for a stage that uses none."""
    metrics: dict[str, float]
    warnings: list[str] = []
    seconds: float
    created: datetime
    files: dict[str, str]
    """Each file's SHA-256, by its path in the artifact."""

    @property
    def address(self) -> str:
        return f"{self.stage}/{self.key}"


# What became of one stage in one run.


class Outcome(Record):
    name: str
    """The stage, or the stage that an imported checkpoint stands for."""
    key: str
    address: str
    path: str
    parents: list[str]
    cached: bool
    reused: bool
    """Whether `--reuse` kept an artifact that other code made."""
    seconds: float
    """Time that this run spent on the stage."""
    working_seconds: float = 0.0
    """The part of it inside the stage's function; the rest went to imports, store and lineage."""
    mlflow_run_id: str | None = None
    """None until MLflow has been reached."""
    metrics: dict[str, float]
    warnings: list[str] = []
