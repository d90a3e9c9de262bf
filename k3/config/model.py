"""The shape of a model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from k3.config.inputs import ImportPath
from k3.config.section import Section
from k3.errors import UserError

RESERVED_TOKENS = 256
MEDIA_PAD_OFFSET = 21

# Far above any real model's, and low enough that nothing hangs or overflows on the way to a plan.
MOST_LAYERS, MOST_EXPERTS, MOST_HEADS, WIDEST, MOST_TOKENS = 2**10, 2**13, 2**12, 2**20, 2**24
Layers = Annotated[int, Field(gt=0, le=MOST_LAYERS)]
Heads = Annotated[int, Field(gt=0, le=MOST_HEADS)]
Width = Annotated[int, Field(gt=0, le=WIDEST)]
_LIMITS = {
    r"(.*_)?n(um)?_(.*_)?layers?|depth": MOST_LAYERS,
    r"(.*_)?n(um)?_(.*_)?experts": MOST_EXPERTS,
    r"(.*_)?n(um)?_(.*_)?heads?": MOST_HEADS,
    r".*(hidden_size|intermediate_size|_dim|_rank)|n_embd|n_inner|d_model": WIDEST,
    r"vocab_size": MOST_TOKENS,
}


def check_sizes(options: dict[str, Any], place: str) -> None:
    """The same limits for any architecture's config.json, by the usual names of its sizes."""
    sections = [options]
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            for pattern, limit in _LIMITS.items() if isinstance(value, int | float) else ():
                if value > limit and re.fullmatch(pattern, key[-100:]):
                    raise UserError(f"{place}: {key} is over the limit of {limit:,}")


class KDAConfig(Section):
    heads: Heads
    """Heads of a KDA layer."""
    head_dim: Width
    """Width of a head's keys and of its values."""
    conv_size: int = Field(4, ge=2, le=64)
    """Taps of the short convolution."""
    gate_bound: float | None = Field(-5.0, ge=-5.0, lt=0)
    """Lowest log-decay of a token; null gives Kimi Linear's unbounded gate."""
    full_rank_gate: bool = True
    """Whether the output gate is one matrix, or Kimi Linear's low-rank pair."""


class MLAConfig(Section):
    heads: Heads
    """Heads of an MLA layer."""
    q_rank: Width | None = None
    """Width of the query's latent; null projects queries directly."""
    kv_rank: Width
    """Width of the latent that the cache holds."""
    key_dim: Width
    """Width of a head's own key."""
    shared_key_dim: Width
    """Width of the key part that all heads share."""
    value_dim: Width
    """Width of a head's value."""
    output_gate: bool = True
    """Whether a sigmoid gate acts on the attention's output."""
    rope_base: PositiveFloat | None = None
    """Rotates the shared key by position, as K2 does; null is K3's, which has no positions."""

    @model_validator(mode="after")
    def _rotates_pairs(self) -> Self:
        if self.rope_base and self.shared_key_dim % 2:
            raise ValueError(f"rope_base needs an even shared_key_dim, not {self.shared_key_dim}")
        return self


class MoEConfig(Section):
    experts: int = Field(ge=2, le=MOST_EXPERTS)
    """Routed experts in a layer."""
    chosen: PositiveInt
    """Routed experts that each token visits."""
    shared: int = Field(ge=0, le=MOST_EXPERTS)
    """Experts that every token visits."""
    hidden: Width
    """Hidden size of one expert."""
    latent: Width | None
    """Width in which routed experts work; null keeps the model's width."""
    latent_norm: bool = True
    """Whether the routed sum is normalised before it leaves the latent width."""
    renormalize: bool = True
    """Whether a token's chosen scores are scaled to sum to one."""
    scale: PositiveFloat = 1.0
    """Factor on the chosen scores."""

    @model_validator(mode="after")
    def _leaves_a_cutoff(self) -> Self:
        if self.chosen >= self.experts:
            raise ValueError(f"chosen ({self.chosen}) must be less than experts ({self.experts})")
        return self


class VisionConfig(Section):
    layers: Layers
    """Blocks of the vision tower."""
    width: Width
    """Width of the tower."""
    heads: Heads
    """Attention heads of a block."""
    qkv_width: Width
    """Width of all heads' queries together."""
    hidden: Width
    """Hidden size of a block's MLP."""
    positions: tuple[Width, Width] = (64, 64)
    """Rows and columns of the learned position table."""
    projector_eps: PositiveFloat = 1e-5
    """Epsilon of the projector's RMSNorm."""

    @model_validator(mode="after")
    def _heads_can_rotate(self) -> Self:
        if self.qkv_width % (4 * self.heads):
            raise ValueError(
                f"qkv_width ({self.qkv_width}) must be a multiple of 4 * heads ({4 * self.heads}): "
                "each head rotates pairs of channels by row and by column"
            )
        if self.width % 2:
            raise ValueError(f"width ({self.width}) must be even")
        return self


class ModelConfig(Section):
    vocab_size: Annotated[int, Field(gt=0, le=MOST_TOKENS)]
    """Tokens, the 256 reserved ones included."""
    width: Width
    """Width of the embedding and of every module's output."""
    layers: Layers
    """Layers, each an attention module and an MLP."""
    mla_every: PositiveInt = 4
    """One layer in so many uses MLA, and so does the last; 1 leaves no KDA."""
    mla_layers: tuple[NonNegativeInt, ...] | None = None
    """Layers that use MLA, counted from 0; null follows `mla_every`."""
    dense_layers: NonNegativeInt = 1
    """Leading layers that have a dense MLP in place of experts."""
    dense_hidden: Width
    """Hidden size of a dense MLP."""
    block_size: PositiveInt | None
    """Layers in an AttnRes block; null gives a plain residual stream."""
    situ: tuple[PositiveFloat, PositiveFloat] | None = (4.0, 25.0)
    """SiTU-GLU's caps on the gate and on the linear branch; null gives SwiGLU."""
    norm_eps: PositiveFloat = 1e-5
    """Epsilon of the RMSNorms."""
    kda: KDAConfig
    """Kimi Delta Attention."""
    mla: MLAConfig
    """Gated multi-head latent attention."""
    moe: MoEConfig
    """Stable LatentMoE."""
    mtp: bool = True
    """Whether a multi-token prediction layer trains alongside."""
    vision: VisionConfig | None = None
    """The vision tower; null for a text-only model."""
    image_token: NonNegativeInt | None = None
    """The id that stands for an image's tokens; null means the reserved `<|media_pad|>`."""
    attention: ImportPath | None = None
    """A module of your own in the place of KDA."""
    mlp: ImportPath | None = None
    """A module of your own in the place of the dense layers' MLP."""

    @model_validator(mode="after")
    def _layers_exist(self) -> Self:
        if self.dense_layers > self.layers:
            raise ValueError(f"dense_layers ({self.dense_layers}) exceeds layers ({self.layers})")
        for layer in self.mla_layers or ():
            if layer >= self.layers:
                raise ValueError(f"mla_layers names layer {layer}; the last is {self.layers - 1}")
        return self

    def uses_mla(self, layer: int) -> bool:
        if self.mla_layers is not None:
            return layer in self.mla_layers
        return (layer + 1) % self.mla_every == 0 or layer == self.layers - 1

    @property
    def foreign_parts(self) -> list[str]:
        """The keys that ask for what the official code cannot compute."""
        parts = {"mla.rope_base": self.mla.rope_base, "attention": self.attention, "mlp": self.mlp}
        return [f"model.{key}" for key, value in parts.items() if value]

    @property
    def departures(self) -> list[str]:
        """In words, how the model differs from K3 other than in its sizes."""
        linear = not all(map(self.uses_mla, range(self.layers)))
        found = {
            "no KDA": not linear,
            f"{self.attention} in place of KDA": linear and self.attention,
            "an unbounded decay in KDA": linear and self.kda.gate_bound is None,
            "a low-rank gate in KDA": linear and not self.kda.full_rank_gate,
            "RoPE": self.mla.rope_base,
            "no gate on MLA": not self.mla.output_gate,
            "no AttnRes": not self.block_size,
            "no LatentMoE": not self.moe.latent,
            "no norm in LatentMoE": self.moe.latent and not self.moe.latent_norm,
            "SwiGLU in place of SiTU-GLU": not self.situ,
            f"{self.mlp} as its dense MLP": self.mlp,
        }
        return [words for words, holds in found.items() if holds]

    @property
    def placeholder(self) -> int:
        if self.image_token is not None:
            return self.image_token
        return self.vocab_size - RESERVED_TOKENS + MEDIA_PAD_OFFSET


LoRATarget = Literal["attention", "mlp", "experts"]


class LoRAConfig(Section):
    rank: Width = 64
    """Rank of each adapter."""
    alpha: PositiveFloat = 64.0
    """An adapter's output is scaled by alpha / rank."""
    targets: tuple[LoRATarget, ...] = Field(("attention", "mlp", "experts"), min_length=1)
    """The modules that get adapters."""
    quantize_base: bool = False
    """QLoRA: hold the frozen routed experts packed as MXFP4."""
