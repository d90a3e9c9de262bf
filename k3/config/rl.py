"""Budgets, judges, the specialists and their distillation."""

from typing import Literal, Self

from pydantic import (
    ConfigDict,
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
from k3.config.tasks import EFFORTS, Effort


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
    budget: PositiveFloat | None = None
    """The multiple of a problem's base budget past which the reward is -1; null sets no limit."""
    steps: PositiveInt | None = None
    """Steps of sampling and learning; null takes the domain's, or else `rl.steps`."""
    problems: PositiveInt | None = None
    """Problems in a step; null takes the domain's, or else `rl.problems`."""
    lr: PositiveFloat | None = None
    """Peak learning rate; null takes the domain's, or else `rl.optimizer.lr`."""


class LadderConfig(SpecialistConfig):
    """A domain's specialists: one for each effort that it names, or else one without an effort."""

    max: SpecialistConfig | None = None
    """The specialist that trains first."""
    high: SpecialistConfig | None = None
    """The specialist with a tighter budget."""
    low: SpecialistConfig | None = None
    """The specialist with the tightest budget."""

    @property
    def efforts(self) -> dict[Effort, SpecialistConfig]:
        """In the order in which they train."""
        return {effort: own for effort in reversed(EFFORTS) if (own := getattr(self, effort))}

    @model_validator(mode="after")
    def _budgets_shrink(self) -> Self:
        budgets = [own.budget for own in self.efforts.values() if own.budget]
        if budgets != sorted(budgets, reverse=True):
            raise ValueError("budgets must be ordered low <= high <= max")
        return self


class RLSettings(Section):
    """What a specialist's stage is handed. A key that is added here reaches it."""

    problems: PositiveInt = 16
    """Problems in a step."""
    samples: int = Field(8, ge=2)
    """Responses to each problem."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    policy: PolicyConfig = PolicyConfig()
    """The policy loss."""
    rollouts: RolloutsConfig = RolloutsConfig()
    """Partial rollouts."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


class RLConfig(RLSettings):
    """Beside its own keys, it holds a section for each domain that differs from them."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, LadderConfig | None] = Field(init=False)

    steps: PositiveInt | None = None
    """Steps of sampling and learning, for each specialist that gives none."""
    start_from: Literal["previous", "sft"] = "previous"
    """Whether `high` follows `max` and `low` follows `high`, or all start from the same model."""

    def specialist(self, domain: str, effort: Effort) -> SpecialistConfig:
        config: SpecialistConfig = getattr(self.ladder(domain), effort)
        return config

    def ladder(self, domain: str) -> LadderConfig | None:
        """None for a domain that has no specialist."""
        return self.__pydantic_extra__.get(domain, LadderConfig())


class DistillConfig(Section):
    steps: PositiveInt
    """Steps of sampling and learning."""
    problems: PositiveInt | dict[Effort, PositiveInt]
    """Problems of each specialist in a step: one number, or one for each effort."""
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

    def problems_at(self, effort: Effort | None) -> int:
        """A specialist without an effort counts as `max`."""
        if isinstance(self.problems, int):
            return self.problems
        return self.problems.get(effort or "max", 0)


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
