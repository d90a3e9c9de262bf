"""A site: where stages run and where artifacts live."""

import os
from pathlib import Path

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from k3.config.compute import Compute
from k3.config.section import Section


def home() -> Path:
    """The folder of the default store, MLflow's SQLite file and the reports."""
    return Path(os.environ.get("K3_HOME") or "k3-home").expanduser().resolve()


class Resources(Section):
    cpu: PositiveInt = 2
    """Cores."""
    memory: str = Field("6Gi", pattern=r"^\d+(\.\d+)?[KMGT]i?$")
    """Memory, as Kubernetes writes it."""
    gpu: NonNegativeInt = 0
    """GPUs; only the stages that run the model ask for them."""


class Site(Section):
    compute: Compute = Compute()
    """What a stage computes on."""
    store: str | None = Field(None, min_length=1)
    """The artifacts' folder or fsspec URL; null means `K3_HOME/store`."""
    mlflow: str | None = Field(None, min_length=1)
    """MLflow's tracking URI; null means the SQLite file `K3_HOME/mlflow.db`."""
    grace_seconds: NonNegativeFloat = 20.0
    """Time that a training stage has after SIGTERM to end its step and save a checkpoint."""
    image: str | None = None
    """The container image of a task on a Flyte cluster, with `k3` installed."""
    resources: Resources = Resources()
    """What a task asks of a Flyte cluster."""
    retries: NonNegativeInt = 2
    """Times that a Flyte cluster restarts a task after an I/O error."""

    @property
    def store_url(self) -> str:
        return self.store or str(home() / "store")

    @property
    def mlflow_uri(self) -> str:
        return self.mlflow or f"sqlite:///{home() / 'mlflow.db'}"
