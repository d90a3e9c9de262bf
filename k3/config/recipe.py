"""A recipe: the whole life of one model."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from k3.config.data import DataConfig
from k3.config.evaluate import EvaluateConfig
from k3.config.model import RESERVED_TOKENS, ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import BudgetsConfig, DistillConfig, JudgeConfig, RLConfig
from k3.config.section import Section
from k3.config.supervised import PretrainConfig, SFTConfig
from k3.config.tasks import TasksConfig

MX_BLOCK = 32


class ChatConfig(Section):
    bodies: Literal["official", "short"] = "official"
    """The text of option messages; `short` suits a small model that is trained from nothing."""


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
    judge: JudgeConfig | None = None
    """What scores the work that no verifier can."""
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
        if self.pretrain.batch_pictures and not (self.model.vision and self.data.has_pictures):
            raise ValueError(
                "pretrain.batch_pictures needs both model.vision and data.pictures, "
                "data.captioned or data.drawings"
            )
        for number, phase in enumerate(self.pretrain.phases):
            rated = {domain for domain, rate in (phase.rates or {}).items() if rate}
            if absent := sorted(rated - self.data.domains):
                raise ValueError(f"pretrain.phases.{number}.rates: no source is {absent[0]}")
        if any(phase.drill_tokens for phase in self.pretrain.phases) and not self.data.drills:
            raise ValueError("pretrain.phases asks for drill_tokens, and data.drills is 0")
        if not (any(self.sft.conversations.values()) or self.sft.files):
            raise ValueError(
                "sft.conversations must give at least one domain a conversation, without sft.files"
            )
        return self
