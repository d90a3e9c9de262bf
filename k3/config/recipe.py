"""A recipe: the whole life of one model."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from k3.config.data import DataConfig
from k3.config.evaluate import EvaluateConfig
from k3.config.inputs import Files
from k3.config.model import RESERVED_TOKENS, ModelConfig
from k3.config.modules import ModulePath
from k3.config.optimizer import LoopConfig, OptimizerConfig, ReplayConfig
from k3.config.rl import (
    BudgetsConfig,
    DistillConfig,
    DPOConfig,
    JudgeConfig,
    RLConfig,
    SpecialistConfig,
)
from k3.config.section import Section
from k3.config.supervised import PretrainConfig, SFTConfig
from k3.config.tasks import DomainConfig, Effort, EnvConfig, TasksConfig
from k3.errors import UserError

MX_BLOCK = 32


class BaseConfig(Section):
    """Text in place of this section is its `path` if it looks like one, and else its `name`."""

    name: str | None = Field(None, min_length=1)
    """A model on the Hugging Face Hub, a stage of the latest run, or an artifact's address."""
    path: Files | None = None
    """A model's folder or URL, in place of `name`."""
    revision: str | None = Field(None, min_length=1)
    """A branch, tag or commit on the Hub. A run pins it to the commit that it finds."""
    trust_remote_code: bool = False
    """Whether Python files that come with the model may run."""

    @property
    def source(self) -> str:
        return self.path or self.name or ""

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either name or path")
        if self.path and self.revision:
            raise ValueError("revision belongs with the name of a model on the Hub")
        return self


class ChatConfig(Section):
    bodies: Literal["official", "short"] = "official"
    """The text of option messages; `short` suits a small model that is trained from nothing."""
    samples: TasksConfig = TasksConfig(
        {"general": DomainConfig(envs=(EnvConfig(name="arithmetic"), EnvConfig(name="ledger")))}
    )
    """Domains, as in `tasks`, whose demonstrations the tokenizer is trained on beside the corpus.
    They are apart from `tasks`, so that changing an environment there pretrains nothing again."""


class QATConfig(Section):
    activations: bool = True
    """Whether activations are rounded to MXFP8 too, beside the weights to MXFP4."""


class QuantizeConfig(LoopConfig):
    """The keys are for a published model without `qat`. Any other is packed as it is."""

    calibration_tokens: NonNegativeInt = 16384
    """Tokens of episodes and passages that GPTQ rounds by; 0 rounds to nearest."""
    steps: NonNegativeInt = 12
    """Optimiser steps of QAT towards the unrounded model, after that."""
    episodes: PositiveInt = 128
    """Episodes that the unrounded model writes for both."""
    batch_episodes: PositiveInt = 4
    """Episodes in a step."""
    validation_episodes: PositiveInt = 24
    """Held-out episodes that the KL is measured on, with a passage for every four."""
    replay: ReplayConfig | None = ReplayConfig(passages=80, per_step=2)
    """Ordinary text beside the episodes."""
    keep: Literal["last", "best"] = "best"
    """The weights that the stage hands on: its last, or those with the least held-out KL."""
    optimizer: OptimizerConfig = OptimizerConfig(name="adamw", lr=5e-5, weight_decay=0, warmup=0.1)
    """The embedding and the head stay frozen."""

    @property
    def calibrates_or_trains(self) -> bool:
        return bool(self.calibration_tokens or self.steps)


class DraftConfig(LoopConfig):
    steps: PositiveInt
    """Optimiser steps."""
    episodes: PositiveInt
    """Episodes that the target writes for the draft to learn from."""
    batch_episodes: PositiveInt = 8
    """Episodes in a step."""
    unroll: PositiveInt = 7
    """Steps that the draft runs on its own outputs, and tokens that it proposes."""
    temperature: float = Field(1.0, gt=0, le=2)
    """At which the target writes. Below 1, a draft does better on greedy replies."""
    vocabulary: int = Field(8192, ge=2)
    """Tokens that a published model's draft can guess: those that the target uses most."""
    validation_problems: PositiveInt = 8
    """Held-out problems of each domain, for the validation loss and `tokens_per_pass`."""
    optimizer: OptimizerConfig
    """Per-head Muon and AdamW."""


class ReleaseConfig(Section):
    shard_bytes: PositiveInt = 5_000_000_000
    """Largest size of a safetensors file."""


@dataclass(frozen=True)
class Specialist:
    """One RL stage, with what it leaves to its domain and to `rl` filled in."""

    domain: str
    effort: Effort | None
    budget: float | None
    steps: int
    problems: int
    lr: float

    @property
    def name(self) -> str:
        return specialist_name(self.domain, self.effort)


def specialist_name(domain: str, effort: Effort | None = None) -> str:
    return f"rl-{domain}-{effort}" if effort else f"rl-{domain}"


class Recipe(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    """Names the MLflow experiment and the registered model; by default, after the recipe's file."""
    seed: NonNegativeInt = 0
    """Each stage derives its own seed from this and its name."""
    base: BaseConfig | None = None
    """A published model to post-train, in place of `model` and `pretrain`."""
    model: ModelConfig | None = None
    """The shape of a model that is pretrained."""
    data: DataConfig = DataConfig()
    """What pretraining reads."""
    chat: ChatConfig = ChatConfig()
    """The chat format of a model that is pretrained."""
    pretrain: PretrainConfig | None = None
    """Pretraining."""
    tasks: TasksConfig = TasksConfig()
    """The domains of post-training, by names of your choice."""
    judge: JudgeConfig | None = None
    """What scores the work that no verifier can."""
    qat: QATConfig | None = QATConfig()
    """Quantization-aware training, in every stage of post-training. With `base`, off by default."""
    sft: SFTConfig | None = None
    """Supervised fine-tuning."""
    dpo: DPOConfig | None = None
    """Direct preference optimisation."""
    budgets: BudgetsConfig | None = None
    """Each problem's base budget."""
    rl: RLConfig | None = None
    """Reinforcement learning: a specialist for each domain, or for each of its efforts."""
    distill: DistillConfig | None = None
    """Multi-teacher on-policy distillation. With null, the specialists are averaged."""
    quantize: QuantizeConfig | None = QuantizeConfig()
    """Packing as MXFP4. With `base`, off by default."""
    draft: DraftConfig | None = None
    """The EAGLE-3 draft."""
    evaluate: EvaluateConfig | None = EvaluateConfig()
    """Evaluation."""
    release: ReleaseConfig | None = ReleaseConfig()
    """The released checkpoint."""
    modules: dict[ModulePath, str] = {}
    """Python files by their paths, for where they cannot lie beside it; see `k3 plan --bundle`."""

    @property
    def shape(self) -> ModelConfig:
        """`model`, for what works only on a model that is pretrained here."""
        if self.model is None:
            raise UserError(f"the recipe `{self.name}` has a `base`, and this needs a `model`")
        return self.model

    @property
    def rounding(self) -> QATConfig | None:
        """`qat`, unless `sft.qat` turns it off."""
        return None if self.sft and not self.sft.qat else self.qat

    @property
    def rounding_in_distill(self) -> QATConfig | None:
        if self.distill and self.distill.qat:
            return self.qat or QATConfig(activations=self.base is None)
        return self.rounding

    @property
    def rounds_afterwards(self) -> bool:
        """Whether `quantize` has more to do than pack."""
        wanted = self.quantize and self.quantize.calibrates_or_trains
        return bool(wanted and self.base and not self.rounding_in_distill)

    @property
    def specialists(self) -> list[Specialist]:
        """By domain, and within one from `max` down."""
        found = []
        for domain in self.tasks:
            if not (self.rl and (ladder := self.rl.ladder(domain))):
                continue
            rungs: list[tuple[Effort | None, SpecialistConfig]] = [*ladder.efforts.items()]
            found += [
                Specialist(
                    domain,
                    effort,
                    budget=own.budget or ladder.budget,
                    steps=own.steps or ladder.steps or self.rl.steps or 0,
                    problems=own.problems or ladder.problems or self.rl.problems,
                    lr=own.lr or ladder.lr or self.rl.optimizer.lr,
                )
                for effort, own in rungs or [(None, ladder)]
            ]
        return found

    @model_validator(mode="after")
    def _starts_from_one_model(self) -> Self:
        if self.base is None:
            if self.model is None or self.pretrain is None:
                raise ValueError(
                    "give base, a model to post-train, or else both model and pretrain"
                )
            _check_pretraining(self.model, self.pretrain, self.data)
            return self
        unused = {
            "model": self.model,
            "pretrain": self.pretrain,
            "chat": self.chat != ChatConfig(),
            "data": self.data != DataConfig(evaluation_sets=self.data.evaluation_sets),
        }
        if key := next((key for key, given in unused.items() if given), None):
            raise ValueError(f"{key} is for pretraining, which a recipe with base does not do")
        return self

    @model_validator(mode="after")
    def _stages_have_what_they_need(self) -> Self:
        if self.sft and not (any(self.sft.conversations.values()) or self.sft.files):
            raise ValueError(
                "sft.conversations must give at least one domain a conversation, without sft.files"
            )
        for key in ("rl", "budgets", "draft"):
            if getattr(self, key) and not self.tasks:
                raise ValueError(f"{key} needs problems to sample from; give tasks a domain")
        if self.quantize and self.quantize.calibrates_or_trains:
            if not self.rounds_afterwards and self.quantize != QuantizeConfig():
                raise ValueError(
                    "the keys of quantize are for a base without qat; "
                    "this model is packed as it is, so write `quantize: true`"
                )
            if self.rounds_afterwards and not (self.tasks or self.quantize.replay):
                raise ValueError(
                    "quantize needs text: keep quantize.replay, or give tasks a domain"
                )
        specialists = self.specialists
        if self.rl and not specialists:
            raise ValueError("rl leaves every domain out; set it to null")
        for own in specialists:
            place = ".".join(filter(None, ("rl", own.domain, own.effort)))
            if not own.steps:
                raise ValueError(f"give rl.steps or {place}.steps")
            if own.budget and not self.budgets:
                raise ValueError(f"{place}.budget needs budgets, which measures what it multiplies")
        # Flyte and some file systems do not tell these apart.
        names = [own.name.lower().replace("_", "-") for own in specialists]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"tasks makes two stages that are named like {twice}; rename a domain")
        if self.distill and not any(self.distill.problems_at(own.effort) for own in specialists):
            raise ValueError("distill has no teacher: it needs rl, and problems for a specialist")
        return self


def _check_pretraining(model: ModelConfig, pretrain: PretrainConfig, data: DataConfig) -> None:
    routed = "moe.latent" if model.moe.latent else "width"
    for key, size in ((routed, model.moe.latent or model.width), ("moe.hidden", model.moe.hidden)):
        if size % MX_BLOCK:
            raise ValueError(
                f"model.{key} ({size}) must be a multiple of {MX_BLOCK}, MXFP4's block"
            )
    if model.vocab_size < 256 + RESERVED_TOKENS:
        raise ValueError(
            f"model.vocab_size ({model.vocab_size}) must hold 256 bytes "
            f"and {RESERVED_TOKENS} reserved tokens"
        )
    if pretrain.batch_pictures and not (model.vision and data.has_pictures):
        raise ValueError(
            "pretrain.batch_pictures needs both model.vision and data.pictures, "
            "data.captioned or data.drawings"
        )
    for number, phase in enumerate(pretrain.phases):
        rated = {domain for domain, rate in (phase.rates or {}).items() if rate}
        if absent := sorted(rated - data.domains):
            raise ValueError(f"pretrain.phases.{number}.rates: no source is {absent[0]}")
    if any(phase.drill_tokens for phase in pretrain.phases) and not data.drills:
        raise ValueError("pretrain.phases asks for drill_tokens, and data.drills is 0")
