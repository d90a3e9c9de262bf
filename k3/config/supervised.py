"""Pretraining and SFT."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.section import Section
from k3.config.tasks import Domain


class Phase(Section):
    context: int = Field(ge=8)
    """Longest run of tokens that attend to each other."""
    steps: PositiveInt
    """Optimiser steps."""
    drill_tokens: NonNegativeInt = 0
    """Tokens of `data.drills` in a step, beside `batch_tokens`."""


class PretrainSettings(Section):
    """What the phases have in common."""

    batch_tokens: PositiveInt
    """Text tokens in a step."""
    batch_pictures: NonNegativeInt = 0
    """Captioned pictures in a step."""
    mtp_weight: NonNegativeFloat = 0.3
    """Weight of the MTP layer's loss."""
    balance_smoothing: float = Field(0.0, ge=0, lt=1)
    """The old router bias's share of the new one; it steadies small batches."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""
    validate_every: PositiveInt = 200
    """Steps between measurements on the validation split."""
    validation_tokens: PositiveInt = 32768
    """Tokens in each of those measurements."""


class PretrainConfig(PretrainSettings):
    phases: tuple[Phase, Phase, Phase, Phase]
    """The four context phases, which share one cosine."""

    @model_validator(mode="after")
    def _batch_holds_a_context(self) -> Self:
        longest = max(phase.context for phase in self.phases)
        if longest > self.batch_tokens:
            raise ValueError(
                f"batch_tokens ({self.batch_tokens}) is less than the longest context ({longest})"
            )
        return self


class SFTConfig(Section):
    steps: PositiveInt
    """Optimiser steps."""
    conversations: dict[Domain, NonNegativeInt]
    """Demonstrations of each domain in a step."""
    balance: bool = False
    """Whether Quantile Balancing goes on; on narrow data it would undo pretraining's biases."""
    qat: bool = True
    """Whether routed experts compute in MXFP4 and MXFP8 from here on."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""
    validate_every: PositiveInt = 100
    """Steps between measurements on the development split."""
    validation_problems: PositiveInt = 64
    """Problems of each domain in those measurements."""
