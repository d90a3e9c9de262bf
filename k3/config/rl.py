"""RL and its algorithms, budgets and judges; distillation; training on preference pairs."""

from dataclasses import dataclass, fields, replace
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
from k3.config.data import Columns
from k3.config.inputs import Files, ImportPath
from k3.config.model import LoRAConfig
from k3.config.optimizer import LoopConfig, OptimizerConfig, ReplayConfig
from k3.config.section import Section
from k3.config.tasks import EFFORTS, Effort


class BudgetsConfig(Section):
    problems: PositiveInt
    """Training problems of each domain: the pool that RL draws from."""
    samples: PositiveInt = 4
    """Samples of the SFT model for each problem, at `max` effort."""
    quantile: float = Field(0.75, ge=0, le=1)
    """The quantile of their lengths that is the problem's base budget."""


Baseline = Literal["mean", "leave-one-out"]
AdvantageScale = Literal["none", "std"]
RatioLevel = Literal["token", "sequence", "product"]
Clipping = Literal["mask", "ppo", "truncate"]
Average = Literal["tokens", "sequences", "constant"]


@dataclass(frozen=True)
class Algorithm:
    """A preset of `PolicyConfig`'s keys, which say what each means."""

    baseline: Baseline = "mean"
    scale: AdvantageScale = "std"
    ratio: RatioLevel = "token"
    clipping: Clipping = "ppo"
    ratio_low: float = 0.8
    ratio_high: float = 1.2
    average: Average = "sequences"
    regularizer: float = 0.0


ALGORITHMS = {
    "k3": Algorithm("mean", "none", "token", "mask", 0.5, 2.0, "tokens", regularizer=0.01),
    "grpo": Algorithm(),
    "dr-grpo": Algorithm(scale="none", average="constant"),
    "dapo": Algorithm(ratio_high=1.28, average="tokens"),
    "gspo": Algorithm(ratio="sequence", ratio_low=0.9997, ratio_high=1.0004),
    "cispo": Algorithm(clipping="truncate", ratio_high=5.0, average="tokens"),
    "rloo": Algorithm(baseline="leave-one-out", scale="none", ratio="product"),
}


class PolicyConfig(Section):
    algorithm: Literal["k3", "grpo", "dr-grpo", "dapo", "gspo", "cispo", "rloo"] = "k3"
    """A preset of the keys from `baseline` to `regularizer`, each of which it fills if null."""
    baseline: Baseline | None = None
    """What a reward is compared with: its group's mean, or that of the rest of the group."""
    scale: AdvantageScale | None = None
    """Whether an advantage is divided by the standard deviation of its group's rewards."""
    ratio: RatioLevel | None = None
    """The importance ratio: a token's own, or its sequence's geometric mean or product."""
    clipping: Clipping | None = None
    """Out of range, a token is masked, clipped as in PPO, or trained at `ratio_high`."""
    ratio_low: float | None = Field(None, gt=0, lt=1)
    """The lower end of the importance ratio's range."""
    ratio_high: float | None = Field(None, gt=1)
    """Its upper end."""
    average: Average | None = None
    """The loss is a mean over tokens, a mean of sequences' means, or sums over `max_tokens`."""
    regularizer: NonNegativeFloat | None = None
    """Weight of the squared log-ratio."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL divergence to the starting model, a copy of which then stays loaded."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    advantage: ImportPath | None = None
    """A function of your own from a group's rewards to its advantages."""
    loss: ImportPath | None = None
    """A function of your own from `k3.rl.loss.SampledTokens` to a loss for each token."""
    temperature: PositiveFloat = 1.0
    """Temperature of the sampler, and of the trainer's log-probabilities."""
    updates: PositiveInt = 1
    """Optimiser updates that share one step's groups; the later ones are off-policy."""
    replay_experts: bool = True
    """Whether the trainer routes each token as the sampler did."""

    @property
    def resolved(self) -> Algorithm:
        """The preset, with the keys that were given."""
        given = {key.name: getattr(self, key.name) for key in fields(Algorithm)}
        changes = {key: value for key, value in given.items() if value is not None}
        return replace(ALGORITHMS[self.algorithm], **changes)

    @model_validator(mode="after")
    def _no_key_is_idle(self) -> Self:
        replaced = {
            "advantage": ("baseline", "scale"),
            "loss": ("ratio", "clipping", "ratio_low", "ratio_high"),
        }
        for plug_in, keys in replaced.items():
            idle = [key for key in keys if getattr(self, key) is not None]
            if idle and getattr(self, plug_in):
                raise ValueError(f"your own {plug_in} takes the place of {idle[0]}; give only one")
        if self.ratio_low and self.resolved.clipping == "truncate":
            raise ValueError("`clipping: truncate` has no ratio_low")
        return self


class RolloutsConfig(Section):
    finish: float = Field(1.0, gt=0, le=1)
    """The share of the episodes in flight that a step waits for; the rest pause until the next."""
    max_staleness: NonNegativeInt | None = None
    """A step also waits for the groups that started this many steps before it; 0 is on-policy.

    Null is 0 if `finish` is 1, and else no limit. A site's samplers work this far ahead.
    """
    tool_passes: NonNegativeInt | None = 8
    """Passes that the engine makes while an environment answers, before it waits for the answer.

    Null never waits, and a run is then no longer reproducible.
    """

    @property
    def staleness(self) -> int | None:
        """The most steps between sampling a token and training on it."""
        return 0 if self.max_staleness is None and self.finish == 1 else self.max_staleness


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


class OnPolicyConfig(LoopConfig):
    """What RL and distillation share."""

    validate_every: PositiveInt = 10
    """Steps between measurements on the development split."""
    validation_problems: NonNegativeInt = 64
    """Problems of each domain that are answered greedily in those measurements."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    policy: PolicyConfig = PolicyConfig()
    """The policy loss."""
    rollouts: RolloutsConfig = RolloutsConfig()
    """Partial rollouts."""
    replay: ReplayConfig | None = None
    """Holds the model to what it predicted on ordinary text."""
    optimizer: OptimizerConfig
    """The optimiser and its schedule."""

    @model_validator(mode="after")
    def _validates_if_it_must(self) -> Self:
        if self.needs_validation and not self.validation_problems:
            raise ValueError("`keep: best` and patience need validation_problems above 0")
        return self


class RLSettings(OnPolicyConfig):
    """What a specialist's stage is handed. A key that is added here reaches it."""

    problems: PositiveInt = 16
    """Problems in a step."""
    samples: int = Field(8, ge=2)
    """Responses to each problem: the size of a group."""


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


class DistillConfig(OnPolicyConfig):
    steps: PositiveInt
    """Steps of sampling and learning."""
    problems: PositiveInt | dict[Effort, PositiveInt]
    """Problems of each specialist in a step: one number, or one for each effort."""
    reward_clip: PositiveFloat = 5.0
    """Largest size of a token's reward."""
    top_k: PositiveInt | None = None
    """Minimises the KL from the teacher over this many tokens at each position; null is MOPD's
    policy gradient, which reads the sampled token alone."""
    qat: bool = False
    """Starts quantization-aware training here, against teachers that were not rounded."""

    @model_validator(mode="after")
    def _no_key_is_idle(self) -> Self:
        idle = {"baseline", "scale", "advantage"}
        if self.top_k:
            idle = set(PolicyConfig.model_fields) - {"temperature", "updates", "replay_experts"}
        if given := sorted(idle & set(self.policy.model_dump(exclude_defaults=True))):
            reason = "top_k replaces the policy loss" if self.top_k else "there are no groups"
            raise ValueError(f"policy.{given[0]} would have no effect: {reason}")
        return self

    def problems_at(self, effort: Effort | None) -> int:
        """A specialist without an effort counts as `max`."""
        if isinstance(self.problems, int):
            return self.problems
        return self.problems.get(effort or "max", 0)


class PairsConfig(LoopConfig):
    """What the stages that learn from preference pairs share."""

    pairs: Files
    """Preference pairs."""
    columns: Columns = {}
    """Names of their columns, each with its role."""
    steps: PositiveInt | None = None
    """Optimiser steps, in place of `epochs`."""
    epochs: PositiveFloat | None = None
    """Passes over the pairs; one, if `steps` is null too."""
    batch_pairs: PositiveInt = 32
    """Pairs in a step."""
    max_tokens: PositiveInt = 8192
    """A longer pair is left out."""
    held_out: float = Field(0.1, ge=0, le=0.25)
    """The share of the prompts whose pairs are validated on, and not trained on."""
    validation_pairs: PositiveInt = 256
    """Most pairs that are held out."""
    lora: LoRAConfig | None = None
    """Train adapters in place of all weights."""
    optimizer: OptimizerConfig
    """The optimiser and its schedule."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give either steps or epochs")
        return self


class DPOConfig(PairsConfig):
    batch_pairs: PositiveInt = 8
    """Pairs in a step."""
    validate_every: PositiveInt = 25
    """Steps between measurements on the held-out pairs."""
    validation_pairs: PositiveInt = 64
    """Most pairs that are held out."""
    beta: PositiveFloat = 0.1
    """Scales the log-ratios to the starting model; a larger one stays closer to it."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO's own loss, SLiC's or IPO's."""
    replay: ReplayConfig | None = None
    """Holds the model to what it predicted on ordinary text."""


class RewardModelConfig(PairsConfig):
    centring: NonNegativeFloat = 0.01
    """Weight of the squared sum of a pair's scores, which keeps a lone score meaningful."""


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
