"""What became of one stage in one run."""

from k3.records.manifest import Record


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
