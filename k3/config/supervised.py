"""Pretraining and SFT."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.data import Columns, TextDomain
from k3.config.inputs import Files, ImportPath
from k3.config.model import LoRAConfig
from k3.config.optimizer import LoopConfig, OptimizerConfig, ReplayConfig
from k3.config.section import Section
from k3.config.tasks import Domain, Effort

FACT_CONTEXT = 256


class Phase(Section):
    context: int = Field(ge=8)
    """Longest run of tokens that attend to each other."""
    steps: PositiveInt
    """Optimiser steps."""
    drill_tokens: NonNegativeInt = 0
    """Tokens of `data.drills` in a step, beside `batch_tokens`."""
    rates: dict[TextDomain, NonNegativeFloat] | None = None
    """Each domain's weight in `batch_tokens`, 0 if left out; null weighs them by their size."""
    long_share: float = Field(0.0, ge=0, le=1)
    """The share of windows that lie wholly within one long document."""
    fact_share: float = Field(0.0, ge=0, le=1)
    """The share of windows that end in a question about facts scattered over them."""

    @model_validator(mode="after")
    def _mix_is_possible(self) -> Self:
        if self.rates is not None and not any(self.rates.values()):
            raise ValueError("rates must give some domain a weight above 0")
        if self.long_share + self.fact_share > 1:
            raise ValueError("long_share and fact_share add up to more than 1")
        if self.fact_share and self.context < FACT_CONTEXT:
            raise ValueError(f"fact_share needs a context of at least {FACT_CONTEXT}")
        return self


class PretrainSettings(LoopConfig):
    """What the phases have in common."""

    batch_tokens: PositiveInt
    """Text tokens in a step."""
    batch_pictures: NonNegativeInt = 0
    """Captioned images in a step."""
    mtp_weight: NonNegativeFloat = 0.3
    """Weight of the MTP layer's loss."""
    objective: ImportPath | None = None
    """A function of your own from a model and a batch to a `Loss`; null predicts the next token."""
    balance: Literal["quantile", "sign", "loss"] = "quantile"
    """Quantile Balancing, or a baseline: a bias that moves by fixed steps, or an auxiliary loss."""
    balance_rate: NonNegativeFloat = 1e-3
    """The step of `sign`, or the weight of `loss`."""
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


class ConversationFiles(Section):
    path: Files
    """Conversations in any shape that k3 reads; of a preference pair, the chosen side."""
    columns: Columns = {}
    """Column names, each with its role."""
    per_step: PositiveInt | None = None
    """Conversations in a step; files with null share `sft.batch_conversations`, by their size."""
    effort: Effort | None = None
    """The effort of those that give none; null is `max`, or none in a recipe without efforts."""
    max_tokens: PositiveInt = 8192
    """A longer conversation is reported and left out, never cut."""
    held_out: float = Field(0.02, ge=0, le=0.25)
    """The share that is validated on, and not trained on."""
    max_broken: float = Field(0.01, ge=0, le=1)
    """The share of records that may be broken and set aside."""


class SFTConfig(LoopConfig):
    steps: PositiveInt | None = None
    """Optimiser steps, in place of `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over `files`, until each has had so many; one, if `steps` is null too."""
    conversations: dict[Domain, NonNegativeInt] = {}
    """Demonstrations of each domain in a step."""
    files: tuple[ConversationFiles, ...] = ()
    """Your own conversations."""
    batch_conversations: PositiveInt = 16
    """Conversations in a step, from the files that give no `per_step`."""
    objective: ImportPath | None = None
    """A function of your own from a model and a batch to a `Loss`; null predicts the next token."""
    balance: bool = False
    """Whether Quantile Balancing goes on; on narrow data it would undo pretraining's biases."""
    qat: bool = True
    """False turns `qat` off, in this stage and in those after it."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the starting model, which QAT does not round."""
    replay: ReplayConfig | None = None
    """Holds the model to what it predicted on ordinary text."""
    validation_problems: PositiveInt = 64
    """Problems of each domain, and held-out conversations of each file, in a measurement."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give either steps or epochs; null drops an inherited one")
        if not (self.steps or self.files):
            raise ValueError("give steps; only files have epochs")
        if self.kl and self.objective:
            raise ValueError("your own objective takes the place of kl; give only one")
        return self
