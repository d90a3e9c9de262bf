"""A site: where stages run and where artifacts live."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.compute import Compute
from k3.config.section import Section, suggest

# What `k3 plan` must know of a site's devices.


def in_bytes(quantity: str) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)([MGT])(i?)", quantity)
    if not parts or not float(parts[1]):
        raise ValueError(f"`{quantity}` is no size as Kubernetes writes it, such as 80Gi or 512M")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** ("MGT".index(parts[2]) + 2))


def _checked(quantity: str) -> str:
    in_bytes(quantity)
    return quantity


Quantity = Annotated[str, AfterValidator(_checked)]


class Hardware(Section):
    memory: Quantity | None = None
    """One device's memory; null asks this machine."""
    tflops: PositiveFloat | None = None
    """One device's peak rate in the site's precision, in TFLOP/s; null asks this machine."""
    training_share: float = Field(0.35, gt=0, le=1)
    """The share of that rate that forward and backward passes reach."""
    sampling_share: float = Field(0.05, gt=0, le=1)
    """The share that the engine reaches."""
    memory_gb_per_second: PositiveFloat = 2000.0
    """What a GPU can read of its own memory. Each decoded token reads the weights."""
    host_gb_per_second: PositiveFloat = 25.0
    """What it can copy to or from the host, for `parallel.offload`."""
    link_gb_per_second: PositiveFloat = 100.0
    """What one device can send to others in its node."""
    network_gb_per_second: PositiveFloat = 12.5
    """What one device can send to other nodes, while all of them send."""


# What a site's tasks ask of a Flyte cluster. Flyte fixes it when they are registered.

Kind = Literal["control", "data", "training", "on_policy", "sampling"]

ON_RANKS: tuple[Kind, ...] = ("training", "on_policy", "sampling")


class Container(Section):
    image: str = Field(min_length=1)
    """One of images/, or any other that has `k3` installed."""
    cpu: PositiveInt = 2
    """Cores."""
    memory: Quantity = "8Gi"
    """The host's memory."""
    disk: Quantity | None = None
    """Scratch space for the copies of a remote store's files; null takes the cluster's default."""
    gpu: NonNegativeInt | None = None
    """GPUs; null takes those that `compute` needs in this kind of task."""
    timeout_hours: PositiveFloat = 24.0
    """The longest that the task may take."""


class Secret(Section):
    variable: str = Field(pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds it in a task."""
    group: str = Field(min_length=1)
    """The name of the Kubernetes secret."""
    key: str = Field(min_length=1)
    """The entry in that secret."""


class FlyteConfig(Section):
    control: Container | None = None
    """The tasks that run no stage, such as start; null takes `data`'s image, a core and 4Gi."""
    data: Container
    """The stages that run no model: base, data, tokenizer, pack, average and release."""
    training: Container
    """One node of the tasks that train on given data: pretrain, dpo and the reward model."""
    on_policy: Container | None = None
    """One node of those that sample too: sft, RL, distill and draft; null takes `training`."""
    sampling: Container
    """One node of budgets, quantize and evaluate; if smaller than `on_policy`, their one pod."""
    retries: NonNegativeInt = 3
    """Times that a task starts again, from its last checkpoint, after a fault that may pass."""
    interruptible: bool | None = None
    """Whether tasks may run on machines that can be taken away; null leaves it to each launch."""
    console: str | None = Field(None, pattern=r"^https?://[^\s()]+$")
    """The address of Flyte's interface, ending in `/console`, for MLflow's runs to link to."""
    secrets: tuple[Secret, ...] = ()
    """Credentials of the store and of MLflow."""
    environment: dict[str, str] = {}
    """Further environment variables. They are no secret: Flyte's interface shows them."""
    pod_template: str | None = Field(None, min_length=1)
    """A `PodTemplate` in the tasks' namespace, for volumes, tolerations and the like."""

    def container(self, kind: Kind) -> Container:
        if kind == "control":
            return self.control or Container(image=self.data.image, cpu=1, memory="4Gi")
        container: Container = getattr(self, kind) or self.training
        return container

    def holds_ranks(self, count: int) -> bool:
        """Whether the `sampling` container has room for a node's ranks, and not just for one."""
        own, node = self.sampling, self.container("on_policy")
        has_gpus = own.gpu is None or own.gpu >= count
        return has_gpus and own.cpu >= node.cpu and in_bytes(own.memory) >= in_bytes(node.memory)


# Another mesh for some of the stages.

STAGE_KINDS = (
    *("pretrain", "sft", "dpo", "reward-model", "budgets", "rl", "distill", "more-sft"),
    *("quantize", "draft", "evaluate", "score"),
)
"""How the names of the stages that run a model begin."""
SAME_IN_ALL_STAGES = ("device", "precision", "sandbox")


def covers(entry: str, stage: str) -> bool:
    """Whether this key of a site's `stages` is the stage's name, or its first words."""
    return f"{stage}-".startswith(f"{entry}-")


def _of_known_kinds(stages: dict[str, dict[str, JsonValue]]) -> dict[str, dict[str, JsonValue]]:
    for entry, own in stages.items():
        if not any(covers(kind, entry) for kind in STAGE_KINDS):
            raise ValueError(
                f"`{entry}` is no stage that runs a model; {suggest(entry, STAGE_KINDS)}"
            )
        if key := next((key for key in SAME_IN_ALL_STAGES if key in own), None):
            raise ValueError(f"{entry}.{key} cannot differ between stages; set it in `compute`")
    return stages


def _merged(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merged(base.get(key), value) for key, value in override.items()}


def home() -> Path:
    """The folder of the default store, MLflow's SQLite file and the reports."""
    return Path(os.environ.get("K3_HOME") or "k3-home").expanduser().resolve()


class Site(Section):
    compute: Compute = Compute()
    """What a stage computes on."""
    stages: Annotated[dict[str, dict[str, JsonValue]], AfterValidator(_of_known_kinds)] = {}
    """Overrides of `compute`, by a stage's name or its first words: `rl`, then `rl-agent-max`."""
    hardware: Hardware = Hardware()
    """The size and the speed of its devices."""
    store: str | None = Field(None, min_length=1)
    """The artifacts' folder or fsspec URL; null means `K3_HOME/store`."""
    mlflow: str | None = Field(None, min_length=1)
    """MLflow's tracking URI; null means the SQLite file `K3_HOME/mlflow.db`."""
    grace_seconds: NonNegativeFloat = 20.0
    """Time that a stage has after SIGTERM to end its step and save a checkpoint or its results."""
    flyte: FlyteConfig | None = None
    """The tasks' containers on a Flyte cluster; null for a site without one."""

    @property
    def store_url(self) -> str:
        return self.store or str(home() / "store")

    @property
    def mlflow_uri(self) -> str:
        return self.mlflow or f"sqlite:///{home() / 'mlflow.db'}"

    def entries(self, stage: str) -> list[str]:
        """The keys of `stages` that hold for this one, in the order in which they apply."""
        return sorted((entry for entry in self.stages if covers(entry, stage)), key=len)

    def at(self, stage: str, kind: Kind | None = None) -> Self:
        """The site as this stage sees it, from this kind of container."""
        compute = self.compute
        if entries := self.entries(stage):
            settings = compute.model_dump(mode="json")
            for entry in entries:
                settings = _merged(settings, self.stages[entry])
            compute = Compute.model_validate_json(json.dumps(settings))
        meshed = any("parallel" in self.stages[entry] for entry in entries)
        if kind == "sampling" and self.flyte and not meshed:
            gpus = compute.parallel.ranks // compute.parallel.nodes * (compute.device != "cpu")
            if not self.flyte.holds_ranks(gpus):
                compute = compute.alone
        return self.model_copy(update={"compute": compute, "stages": {}})

    def gpus(self, kind: Kind) -> int:
        """Those that one node needs for this kind of task."""
        parallel, engine = self.compute.parallel, self.compute.engine
        if self.compute.device == "cpu" or kind in ("control", "data"):
            return 0
        if kind != "sampling" or parallel.ranks > 1:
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
            asked, needed = self.flyte.container(kind).gpu, self.at("", kind).gpus(kind)
            if asked is not None and asked < needed:
                raise ValueError(f"flyte.{kind}.gpu is {asked}; compute needs {needed}")
        return self
