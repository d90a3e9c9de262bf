"""The shape of a model."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from k3.config.inputs import ImportPath
from k3.config.section import Section

RESERVED_TOKENS = 256
MEDIA_PAD_OFFSET = 21


class KDAConfig(Section):
    heads: PositiveInt
    """Heads of a KDA layer."""
    head_dim: PositiveInt
    """Width of a head's keys and of its values."""
    conv_size: int = Field(4, ge=2)
    """Taps of the short convolution."""
    gate_bound: float | None = Field(-5.0, ge=-5.0, lt=0)
    """Lowest log-decay of a token; null gives Kimi Linear's unbounded gate."""
    full_rank_gate: bool = True
    """Whether the output gate is one matrix, or Kimi Linear's low-rank pair."""


class MLAConfig(Section):
    heads: PositiveInt
    """Heads of an MLA layer."""
    q_rank: PositiveInt | None = None
    """Width of the query's latent; null projects queries directly."""
    kv_rank: PositiveInt
    """Width of the latent that the cache holds."""
    key_dim: PositiveInt
    """Width of a head's own key."""
    shared_key_dim: PositiveInt
    """Width of the key part that all heads share."""
    value_dim: PositiveInt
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
    experts: int = Field(ge=2)
    """Routed experts in a layer."""
    chosen: PositiveInt
    """Routed experts that each token visits."""
    shared: NonNegativeInt
    """Experts that every token visits."""
    hidden: PositiveInt
    """Hidden size of one expert."""
    latent: PositiveInt | None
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
    layers: PositiveInt
    """Blocks of the vision tower."""
    width: PositiveInt
    """Width of the tower."""
    heads: PositiveInt
    """Attention heads of a block."""
    qkv_width: PositiveInt
    """Width of all heads' queries together."""
    hidden: PositiveInt
    """Hidden size of a block's MLP."""
    positions: tuple[PositiveInt, PositiveInt] = (64, 64)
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
    vocab_size: PositiveInt
    """Tokens, the 256 reserved ones included."""
    width: PositiveInt
    """Width of the embedding and of every module's output."""
    layers: PositiveInt
    """Layers, each an attention module and an MLP."""
    mla_every: PositiveInt = 4
    """One layer in so many uses MLA, and so does the last; 1 leaves no KDA."""
    mla_layers: tuple[NonNegativeInt, ...] | None = None
    """Layers that use MLA, counted from 0; null follows `mla_every`."""
    dense_layers: NonNegativeInt = 1
    """Leading layers that have a dense MLP in place of experts."""
    dense_hidden: PositiveInt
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
    """The id that stands for a picture's tokens; null means the reserved `<|media_pad|>`."""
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
    rank: PositiveInt = 64
    """Rank of each adapter."""
    alpha: PositiveFloat = 64.0
    """An adapter's output is scaled by alpha / rank."""
    targets: tuple[LoRATarget, ...] = Field(("attention", "mlp", "experts"), min_length=1)
    """The modules that get adapters."""
    quantize_base: bool = False
    """QLoRA: hold the frozen routed experts packed as MXFP4."""
