"""What training stages share: the optimiser, the loop around it, and replay."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from k3.config.inputs import Files, ImportPath
from k3.config.section import Section


class OptimizerConfig(Section):
    name: Literal["muon", "adamw"] = "muon"
    """Muon for the matrices and AdamW for the rest, or AdamW for all."""
    lr: PositiveFloat
    """Peak learning rate of Muon and of AdamW."""
    final_lr: float = Field(0.1, ge=0, le=1)
    """Where the cosine ends, as a share of the peak."""
    warmup: float = Field(0.01, ge=0, lt=1)
    """Share of the steps that warm up."""
    weight_decay: NonNegativeFloat = 0.1
    """Decay of matrices, at the unscaled rate."""
    momentum: float = Field(0.95, ge=0, lt=1)
    """Muon's Nesterov momentum."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's. A gradient this small is mostly rounding, and still makes half a step."""
    clip: PositiveFloat = 1.0
    """Largest norm of the whole gradient."""
    qk_clip: PositiveFloat = 100.0
    """Largest attention logit that QK-clip tolerates."""
    per_head: bool = True
    """Whether Muon orthogonalises queries, keys and values head by head, or whole as in K2."""
    plug_in: ImportPath | None = None
    """A `torch.optim.Optimizer` of your own, which takes the matrices in Muon's place."""


class LoopConfig(Section):
    """The keys of every stage that trains."""

    validate_every: PositiveInt = 100
    """Steps between measurements on the development split."""
    keep: Literal["last", "best"] = "last"
    """The weights that the stage hands on: its last, or those that validated best."""
    patience: PositiveInt | None = None
    """Stops early after this many measurements in a row without a new best."""
    save_every: PositiveInt | None = None
    """Steps between the checkpoints that stay with the stage, as `STAGE@STEP`."""

    @property
    def needs_validation(self) -> bool:
        return self.keep == "best" or self.patience is not None


class ReplayConfig(Section):
    text: Files | None = None
    """Ordinary text; with null, the starting model writes some itself."""
    passages: PositiveInt = 128
    """Passages that are drawn from the text, or written."""
    context: int = Field(128, ge=8)
    """Most tokens in a passage."""
    per_step: PositiveInt = 4
    """Passages in an optimiser step."""
    weight: PositiveFloat = 1.0
    """Weight of the mean KL divergence from the starting model on them."""
