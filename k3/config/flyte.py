"""What a site's tasks ask of a Flyte cluster. Flyte fixes it when they are registered."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from k3.config.hardware import Quantity
from k3.config.section import Section

Kind = Literal["data", "training", "on_policy", "sampling"]

ON_RANKS: tuple[Kind, ...] = ("training", "on_policy")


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
    data: Container
    """The tasks that run no model: start, import, data, tokenizer, pack, release and finish."""
    training: Container
    """One node of the tasks that train on given data: pretrain and the reward model."""
    on_policy: Container | None = None
    """One node of those that sample too: sft, RL, distill and draft; null takes `training`."""
    sampling: Container
    """The tasks that only run a model, without ranks: budgets, quantize and evaluate."""
    retries: NonNegativeInt = 3
    """Times that a task starts again, from its last checkpoint, after a fault that may pass."""
    interruptible: bool = False
    """Whether tasks may run on machines that can be taken away."""
    secrets: tuple[Secret, ...] = ()
    """Credentials of the store and of MLflow."""
    environment: dict[str, str] = {}
    """Further environment variables. They are no secret: Flyte's interface shows them."""
    pod_template: str | None = Field(None, min_length=1)
    """A `PodTemplate` in the tasks' namespace, for volumes, tolerations and the like."""

    def container(self, kind: Kind) -> Container:
        container: Container = getattr(self, kind) or self.training
        return container
