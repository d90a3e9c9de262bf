"""What scores the work that no verifier can."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from k3.config.inputs import Files
from k3.config.language import LanguageModelConfig
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.section import Section


class RewardModelConfig(Section):
    pairs: Files
    """Preference pairs."""
    steps: PositiveInt
    """Optimiser steps."""
    batch_pairs: PositiveInt = 32
    """Pairs in a step."""
    max_tokens: PositiveInt = 8192
    """A longer pair is left out."""
    centring: NonNegativeFloat = 0.01
    """Weight of the squared sum of a pair's scores, which keeps a lone score meaningful."""
    lora: LoRAConfig | None = None
    """Train adapters and the head in place of all weights."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


class JudgeConfig(Section):
    generative: LanguageModelConfig | None = None
    """A language model that writes a rubric, and scores outputs against it."""
    reward_model: RewardModelConfig | None = None
    """A reward model, which the stage `reward-model` trains from the SFT model."""
    length: float | None = Field(1.5, ge=1)
    """An output longer than this multiple of the SFT model's loses its comparisons."""
    opponents: PositiveInt | None = None
    """An output meets this many of those after it in its group, as in a ring; null meets all."""

    @model_validator(mode="after")
    def _names_one_judge(self) -> Self:
        if (self.generative is None) == (self.reward_model is None):
            raise ValueError("give either generative or reward_model")
        return self
