"""A site: where stages run and where artifacts live."""

import os
from pathlib import Path
from typing import Self, get_args

from pydantic import Field, NonNegativeFloat, model_validator

from k3.config.compute import Compute
from k3.config.flyte import ON_RANKS, FlyteConfig, Kind
from k3.config.hardware import Hardware
from k3.config.section import Section


def home() -> Path:
    """The folder of the default store, MLflow's SQLite file and the reports."""
    return Path(os.environ.get("K3_HOME") or "k3-home").expanduser().resolve()


class Site(Section):
    compute: Compute = Compute()
    """What a stage computes on."""
    hardware: Hardware = Hardware()
    """The size and the speed of its devices."""
    store: str | None = Field(None, min_length=1)
    """The artifacts' folder or fsspec URL; null means `K3_HOME/store`."""
    mlflow: str | None = Field(None, min_length=1)
    """MLflow's tracking URI; null means the SQLite file `K3_HOME/mlflow.db`."""
    grace_seconds: NonNegativeFloat = 20.0
    """Time that a training stage has after SIGTERM to end its step and save a checkpoint."""
    flyte: FlyteConfig | None = None
    """The tasks' containers on a Flyte cluster; null for a site without one."""

    @property
    def store_url(self) -> str:
        return self.store or str(home() / "store")

    @property
    def mlflow_uri(self) -> str:
        return self.mlflow or f"sqlite:///{home() / 'mlflow.db'}"

    def gpus(self, kind: Kind) -> int:
        """Those that one node needs for this kind of task."""
        parallel, engine = self.compute.parallel, self.compute.engine
        if self.compute.device == "cpu" or kind == "data":
            return 0
        if kind in ON_RANKS:
            return parallel.ranks // parallel.nodes
        return engine.vllm.tensor_parallel if engine.name == "vllm" else 1

    @model_validator(mode="after")
    def _suits_a_cluster(self) -> Self:
        if self.flyte is None:
            return self
        if not (self.store and self.mlflow):
            raise ValueError("flyte needs a store and an mlflow that all its machines can reach")
        if self.compute.device != "cpu" and not self.hardware.memory:
            raise ValueError("flyte needs hardware.memory, since no GPU is at hand as a run starts")
        for kind in get_args(Kind):
            asked = self.flyte.container(kind).gpu
            if asked is not None and asked < self.gpus(kind):
                raise ValueError(f"flyte.{kind}.gpu is {asked}; compute needs {self.gpus(kind)}")
        return self
