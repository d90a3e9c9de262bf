"""Per-head Muon, AdamW and their schedule."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from k3.config.inputs import ImportPath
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
