"""A recipe: the whole life of one model."""

from typing import Literal, Self, get_args

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.model import RESERVED_TOKENS, LoRAConfig, ModelConfig
from k3.config.section import Section

Domain = Literal["general", "agent", "coding"]
Effort = Literal["low", "high", "max"]
DOMAINS: tuple[Domain, ...] = get_args(Domain)
EFFORTS: tuple[Effort, ...] = get_args(Effort)
STANDARD_LIBRARY = "python-stdlib"
MX_BLOCK = 32


class DataConfig(Section):
    text: str = STANDARD_LIBRARY
    """A folder or file of text or JSONL, or `python-stdlib` for this Python's own library."""
    max_bytes: PositiveInt | None = None
    """Keep a seeded sample of documents of at most this total size."""
    held_out: float = Field(0.02, gt=0, le=0.25)
    """Share of the documents in the validation split, and again in the test split."""
    drills: NonNegativeInt = 0
    """Generated documents of 200 arithmetic facts each, for `pretrain.phases.N.drill_tokens`."""
    pictures: Literal["digits"] | None = None
    """Captioned pictures: scikit-learn's handwritten digits, or none."""


class ChatConfig(Section):
    bodies: Literal["official", "short"] = "official"
    """The text of option messages; `short` suits a small model that is trained from nothing."""


class OptimizerConfig(Section):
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
    clip: PositiveFloat = 1.0
    """Largest norm of the whole gradient."""
    qk_clip: PositiveFloat = 100.0
    """Largest attention logit that QK-clip tolerates."""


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


class EnvConfig(Section):
    name: str
    """A built-in environment, or `package.module:Class`."""
    weight: PositiveFloat = 1.0
    """Its share of the domain's problems."""
    options: dict[str, JsonValue] = {}
    """Arguments of the environment's class."""


class DomainConfig(Section):
    envs: tuple[EnvConfig, ...] = Field(min_length=1)
    """The domain's environments."""
    max_tokens: PositiveInt = 256
    """Most tokens that the model may write in an episode."""


class TasksConfig(Section):
    general: DomainConfig
    """Reasoning, knowledge and vision; thinking counts against the budget."""
    agent: DomainConfig
    """Work with tools; all output counts against the budget."""
    coding: DomainConfig
    """Programs; all output counts against the budget."""

    def of(self, domain: Domain) -> DomainConfig:
        config: DomainConfig = getattr(self, domain)
        return config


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
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


class DraftConfig(Section):
    steps: PositiveInt
    """Optimiser steps."""
    episodes: PositiveInt
    """Episodes that the target writes for the draft to learn from."""
    batch_episodes: PositiveInt = 8
    """Episodes in a step."""
    unroll: PositiveInt = 7
    """Steps that the draft runs on its own outputs, and tokens that it proposes."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


class EvaluateConfig(Section):
    split: Literal["dev", "test"] = "test"
    """The held-out split; tune on `dev`."""
    problems: PositiveInt = 400
    """Problems of each domain."""
    documents: PositiveInt = 1000
    """Most held-out documents on which bits per byte are measured."""
    draft_problems: PositiveInt = 32
    """Problems of each domain on which the draft is measured."""


class ReleaseConfig(Section):
    shard_bytes: PositiveInt = 5_000_000_000
    """Largest size of a safetensors file."""


class Recipe(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    """Names the MLflow experiment and the registered model."""
    seed: NonNegativeInt = 0
    """Each stage derives its own seed from this and its name."""
    model: ModelConfig
    """The model's shape."""
    data: DataConfig = DataConfig()
    """What pretraining reads."""
    chat: ChatConfig = ChatConfig()
    """The chat format."""
    pretrain: PretrainConfig
    """Pretraining."""
    tasks: TasksConfig
    """The environments of post-training."""
    sft: SFTConfig
    """Supervised fine-tuning."""
    budgets: BudgetsConfig
    """Each problem's base budget."""
    rl: RLConfig
    """The nine specialists."""
    distill: DistillConfig
    """Multi-teacher on-policy distillation."""
    draft: DraftConfig
    """The EAGLE-3 draft."""
    evaluate: EvaluateConfig = EvaluateConfig()
    """Evaluation."""
    release: ReleaseConfig = ReleaseConfig()
    """The released checkpoint."""

    @model_validator(mode="after")
    def _stages_fit_the_model(self) -> Self:
        moe = self.model.moe
        routed = "moe.latent" if moe.latent else "width"
        for key, size in ((routed, moe.latent or self.model.width), ("moe.hidden", moe.hidden)):
            if size % MX_BLOCK:
                raise ValueError(
                    f"model.{key} ({size}) must be a multiple of {MX_BLOCK}, MXFP4's block"
                )
        if self.model.vocab_size < 256 + RESERVED_TOKENS:
            raise ValueError(
                f"model.vocab_size ({self.model.vocab_size}) must hold 256 bytes "
                f"and {RESERVED_TOKENS} reserved tokens"
            )
        if self.pretrain.batch_pictures and not (self.model.vision and self.data.pictures):
            raise ValueError("pretrain.batch_pictures needs both model.vision and data.pictures")
        if any(phase.drill_tokens for phase in self.pretrain.phases) and not self.data.drills:
            raise ValueError("pretrain.phases asks for drill_tokens, and data.drills is 0")
        if not any(self.sft.conversations.values()):
            raise ValueError("sft.conversations must give at least one domain a conversation")
        return self
