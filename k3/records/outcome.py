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
    mlflow_run_id: str
    metrics: dict[str, float]
