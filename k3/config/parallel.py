"""How a site spreads training over devices."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from k3.config.section import Section


class ParallelConfig(Section):
    """A training stage runs on `data × expert × context × pipeline` ranks, one for each device."""

    data: PositiveInt = 1
    """Copies of the model, which see different examples."""
    expert: PositiveInt = 1
    """Ranks that split the routed experts. They too see different examples."""
    context: PositiveInt = 1
    """Ranks that split each micro-batch along its tokens."""
    pipeline: PositiveInt = 1
    """Ranks that split the layers."""
    virtual_stages: PositiveInt = 1
    """Runs of layers that each pipeline rank holds."""
    zero: Literal[1, 2] = 1
    """Ranks with the same weights split the optimiser's state (1), or also the gradients (2)."""
    recompute: bool = False
    """Keep only each layer's input, and compute its activations again in the backward pass."""
    offload: bool = False
    """Keep what the backward pass needs in the host's memory."""
    nodes: PositiveInt = 1
    """Machines that the ranks are spread over, equally."""
    restarts: NonNegativeInt = 2
    """Times that a stage's ranks start again from the last checkpoint after one of them died."""
    timeout_seconds: PositiveFloat = 1800.0
    """How long a rank waits for the others."""

    @property
    def ranks(self) -> int:
        return self.data * self.expert * self.context * self.pipeline

    @property
    def stages(self) -> int:
        return self.pipeline * self.virtual_stages

    def layers_of(self, stage: int, layers: int) -> range:
        """Stage `s` is on pipeline rank `s % pipeline`. The last, with the head, gets no spare."""
        size, spare = divmod(layers, self.stages)
        return range(stage * size + min(stage, spare), (stage + 1) * size + min(stage + 1, spare))

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(f"{self.ranks} ranks cannot be spread equally over {self.nodes} nodes")
        if self.virtual_stages > 1 and self.pipeline == 1:
            raise ValueError("virtual_stages needs a pipeline of 2 or more")
        return self

    def objection(self, layers: int, experts: int) -> str | None:
        """Why a model of this shape cannot be split so, if it cannot."""
        if experts % self.expert:
            return (
                f"compute.parallel.expert is {self.expert}, which does not divide {experts} experts"
            )
        if self.stages > layers:
            return (
                f"compute.parallel.pipeline × virtual_stages is {self.stages}, "
                f"and the model has only {layers} layers"
            )
        return None
