"""Budgets, judges, the specialists and their distillation."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.client import LanguageModelConfig
from k3.config.inputs import Files
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.section import Section
from k3.config.tasks import Domain, Effort

# Budgets, the nine specialists and their distillation.


class BudgetsConfig(Section):
    problems: PositiveInt
    """Training problems of each domain: the pool that RL draws from."""
    samples: PositiveInt = 4
    """Samples of the SFT model for each problem, at `max` effort."""
    quantile: float = Field(0.75, ge=0, le=1)
    """The quantile of their lengths that is the problem's base budget."""


class PolicyConfig(Section):
    temperature: PositiveFloat = 1.0
    """Temperature of the sampler, and of the trainer's log-probabilities."""
    updates: PositiveInt = 1
    """Optimiser steps among which one round of sampling is shared out; the later ones are stale."""
    ratio_low: float = Field(0.5, gt=0, lt=1)
    """A token whose probability fell below this share of the sampler's is masked."""
    ratio_high: float = Field(2.0, gt=1)
    """A token whose probability rose above this multiple of the sampler's is masked."""
    regularizer: NonNegativeFloat = 0.01
    """Weight of the squared log-ratio."""
    replay_experts: bool = True
    """Whether the trainer routes each token as the sampler did."""


class RolloutsConfig(Section):
    finish: float = Field(1.0, gt=0, le=1)
    """The share of the episodes in flight that a round waits for; the rest pause until the next."""
    max_staleness: PositiveInt | None = None
    """A round also waits for the groups that started this many rounds before it."""
    tool_passes: NonNegativeInt | None = 8
    """Passes that the engine makes while an environment answers, before it waits for the answer.

    Null never waits, and a run is then no longer reproducible.
    """


class SpecialistConfig(Section):
    budget: PositiveFloat
    """The multiple of a problem's base budget past which the reward is -1."""
    steps: PositiveInt
    """Rounds of sampling and learning."""
    problems: PositiveInt | None = None
    """Problems in a step; null takes `rl.problems`."""
    lr: PositiveFloat | None = None
    """Peak learning rate; null takes `rl.optimizer.lr`."""


class LadderConfig(Section):
    max: SpecialistConfig
    """The specialist that trains first."""
    high: SpecialistConfig
    """The specialist with a tighter budget."""
    low: SpecialistConfig
    """The specialist with the tightest budget."""

    @model_validator(mode="after")
    def _budgets_shrink(self) -> Self:
        if not self.low.budget <= self.high.budget <= self.max.budget:
            raise ValueError("budgets must be ordered low <= high <= max")
        return self


class RLConfig(Section):
    problems: PositiveInt = 16
    """Problems in a step."""
    samples: int = Field(8, ge=2)
    """Responses to each problem."""
    start_from: Literal["previous", "sft"] = "previous"
    """Whether `high` follows `max` and `low` follows `high`, or both start from SFT."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    policy: PolicyConfig = PolicyConfig()
    """The policy loss."""
    rollouts: RolloutsConfig = RolloutsConfig()
    """Partial rollouts."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""
    general: LadderConfig
    """The general specialists."""
    agent: LadderConfig
    """The agent specialists."""
    coding: LadderConfig
    """The coding specialists."""

    def specialist(self, domain: Domain, effort: Effort) -> SpecialistConfig:
        config: SpecialistConfig = getattr(getattr(self, domain), effort)
        return config


class DistillConfig(Section):
    steps: PositiveInt
    """Rounds of sampling and learning."""
    problems: dict[Effort, PositiveInt] = Field(min_length=1)
    """Problems of each domain in a step, by effort."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    reward_clip: PositiveFloat = 5.0
    """Largest size of a token's reward."""
    policy: PolicyConfig = PolicyConfig()
    """The policy loss."""
    rollouts: RolloutsConfig = RolloutsConfig()
    """Partial rollouts."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


# What scores the work that no verifier can.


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
