"""What an official config.json may say, read with mistakes named.

A `Literal` lists the values that k3 implements. A default is what Kimi Linear means by leaving the
key out. Aliases are the names that `transformers` uses for the same thing.
"""

import json
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from k3.errors import UserError

# Keys that change nothing in the forward pass: bookkeeping, defaults of generation, sizes that
# follow from others, and the rotation that NoPE never applies.
INERT = frozenset(
    """
    architectures auto_map transformers_version torch_dtype id2label label2id return_dict use_cache
    tokenizer_class ignore_index image_placeholder initializer_range pretraining_tp sep_token_id
    max_length length_penalty num_beams num_beam_groups num_return_sequences repetition_penalty
    do_sample temperature top_k top_p typical_p output_attentions output_hidden_states
    output_router_logits use_bfloat16 head_dim qk_head_dim rope_theta experts_implementation
    """.split()  # noqa: SIM905
)


def _either(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class Options(BaseModel):
    """An unknown option may change the mathematics, so it passes only when it is switched off."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="after")
    def _nothing_unknown_is_on(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in INERT and not key.startswith("_"):
                raise ValueError(
                    f"the option {key} is not implemented; remove it if it changes no output"
                )
        return self


class MXFP4Weights(BaseModel):
    type: Literal["float"] = "float"
    num_bits: Literal[4] = 4
    group_size: Literal[32] = 32
    strategy: Literal["group"] = "group"
    symmetric: Literal[True] = True
    actorder: Literal[None] = None


class QuantizedGroup(BaseModel):
    weights: MXFP4Weights
    input_activations: Literal[None] = None
    output_activations: Literal[None] = None


class QuantizationOptions(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: Literal["mxfp4-pack-quantized"]
    config_groups: dict[str, QuantizedGroup]
    kv_cache_scheme: Literal[None] = None


class Settings(BaseModel):
    """Our own key, `k3`: what the official options cannot say."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    mxfp4_weights: bool = False
    mxfp8_activations: bool = False
    draft_fusion: bool = False


class Usage(BaseModel):
    """Facts for other tools, which a conversion passes on as they are."""

    dtype: str | None = _either("dtype", "torch_dtype", default=None)
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    max_position_embeddings: PositiveInt = _either(
        "max_position_embeddings", "model_max_length", default=1_048_576
    )


class KDAOptions(Options):
    num_heads: PositiveInt
    head_dim: PositiveInt
    short_conv_kernel_size: int = Field(4, ge=2)
    kda_layers: list[PositiveInt]
    full_attn_layers: list[PositiveInt]
    gate_lower_bound: float | None = Field(None, ge=-5.0, lt=0)
    use_full_rank_gate: bool = False


class TextOptions(Options, Usage):
    model_type: Literal["kimi_linear"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    first_k_dense_replace: NonNegativeInt
    num_nextn_predict_layers: Literal[0, 1] = 0
    attn_res_block_size: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-5
    tie_word_embeddings: Literal[False] = False

    hidden_act: Literal["situ", "silu"]
    activation_situ_beta: PositiveFloat | None = None
    activation_situ_linear_beta: PositiveFloat | None = None

    linear_attn_config: KDAOptions

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: bool = False

    num_experts: PositiveInt = _either("num_experts", "num_local_experts")
    num_experts_per_token: PositiveInt = _either("num_experts_per_token", "num_experts_per_tok")
    num_shared_experts: NonNegativeInt = _either("num_shared_experts", "n_shared_experts")
    moe_intermediate_size: PositiveInt
    routed_expert_hidden_size: PositiveInt | None = None
    latent_moe_use_norm: bool = False
    moe_renormalize: bool = _either("moe_renormalize", "norm_topk_prob", default=True)
    routed_scaling_factor: PositiveFloat
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    num_expert_group: Literal[1] = _either("num_expert_group", "n_group", default=1)
    topk_group: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    use_grouped_topk: bool = True

    quantization_config: QuantizationOptions | None = None
    k3: Settings = Settings()

    @model_validator(mode="before")
    @classmethod
    def _respell_transformers(cls, options: Any) -> Any:
        """`save_pretrained` flattens KDA's options and lists each layer's kind."""
        if not isinstance(options, dict):
            return options
        options = dict(options)
        kda = dict(options.get("linear_attn_config") or {})
        for flat, nested in (
            ("linear_num_heads", "num_heads"),
            ("linear_head_dim", "head_dim"),
            ("linear_conv_kernel_dim", "short_conv_kernel_size"),
        ):
            if flat in options:
                kda.setdefault(nested, options.pop(flat))
        if kinds := options.pop("layer_types", None):
            kda["kda_layers"] = [i for i, k in enumerate(kinds, 1) if k == "linear_attention"]
            kda["full_attn_layers"] = [i for i, k in enumerate(kinds, 1) if k == "full_attention"]
        if kinds := list(options.pop("mlp_layer_types", None) or ()):
            dense = options["first_k_dense_replace"] = kinds.count("dense")
            if kinds != ["dense"] * dense + ["sparse"] * (len(kinds) - dense):
                raise ValueError("mlp_layer_types: only leading dense layers are implemented")
        return options | ({"linear_attn_config": kda} if kda else {})

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        kda = self.linear_attn_config
        listed = sorted(kda.kda_layers + kda.full_attn_layers)
        if len(listed) != self.num_hidden_layers or listed != list(range(1, len(listed) + 1)):
            raise ValueError(
                "kda_layers and full_attn_layers must together name each layer once, from 1 to "
                f"num_hidden_layers ({self.num_hidden_layers})"
            )
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            raise ValueError("num_key_value_heads must equal num_attention_heads")
        if self.hidden_act == "situ" and not self.situ:
            raise ValueError("situ needs activation_situ_beta and activation_situ_linear_beta")
        if self.num_experts_per_token >= self.num_experts:
            raise ValueError("num_experts_per_token must be less than num_experts")
        return self

    @property
    def situ(self) -> tuple[float, float] | None:
        gate, linear = self.activation_situ_beta, self.activation_situ_linear_beta
        return (gate, linear) if self.hidden_act == "situ" and gate and linear else None


class VisionOptions(Options):
    model_type: str | None = Field(default=None, exclude=True)
    vt_num_hidden_layers: PositiveInt
    vt_hidden_size: PositiveInt
    vt_num_attention_heads: PositiveInt
    vt_intermediate_size: PositiveInt
    qkv_hidden_size: PositiveInt
    init_pos_emb_height: PositiveInt
    init_pos_emb_width: PositiveInt
    mm_hidden_size: PositiveInt
    text_hidden_size: PositiveInt
    projector_ln_eps: PositiveFloat = 1e-5

    patch_size: Literal[14] = 14
    init_pos_emb_time: Literal[4] = 4
    pos_emb_type: Literal["divided_fixed"] = "divided_fixed"
    pos_emb_interpolation_mode: Literal["bilinear"] = "bilinear"
    norm_type: Literal["rmsnorm"] = "rmsnorm"
    mlp_type: Literal["mlp2"] = "mlp2"
    activation_func: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_bias: Literal[False] = False
    linear_bias: Literal[False] = False
    patch_embed_proj_bias: Literal[False] = False
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"
    merge_kernel_size: tuple[Literal[2], Literal[2]] = (2, 2)
    mm_projector_type: Literal["patchmergerv2"] = "patchmergerv2"
    projector_hidden_act: Literal["gelu"] = "gelu"


class MultimodalOptions(Options, Usage):
    model_type: Literal["kimi_k3"]
    text_config: TextOptions
    vision_config: VisionOptions
    media_placeholder_token_id: NonNegativeInt
    tie_word_embeddings: Literal[False] = False
    quantization_config: QuantizationOptions | None = None

    @model_validator(mode="after")
    def _projector_fits(self) -> Self:
        vision = self.vision_config
        if vision.mm_hidden_size != vision.vt_hidden_size:
            raise ValueError("vision_config.mm_hidden_size must equal vt_hidden_size")
        if vision.text_hidden_size != self.text_config.hidden_size:
            raise ValueError("vision_config.text_hidden_size must equal text_config.hidden_size")
        if self.media_placeholder_token_id >= self.text_config.vocab_size:
            raise ValueError("media_placeholder_token_id must be less than text_config.vocab_size")
        return self


class Kind(BaseModel):
    """Read first, so that another architecture is reported as such."""

    model_type: Literal["kimi_k3", "kimi_linear"]


# Reading a checkpoint's JSON into a typed schema, with mistakes named.

T = TypeVar("T")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def parse(content: bytes, path: Path) -> dict[str, Any]:
    """Parses one JSON object, in UTF-8 or UTF-16, with or without a byte-order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise UserError(f"{path}: the key {key} appears twice")
            found[key] = value
        return found

    try:
        document = json.loads(content, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected a JSON object, found {type(document).__name__}")
    return document


def check(schema: type[T], document: object, path: Path) -> T:
    try:
        return TypeAdapter(schema).validate_python(document)
    except ValidationError as error:
        raise explain(error, path) from None


def explain(error: ValidationError, path: Path) -> UserError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return UserError(f"{path}: {place} is missing")
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "literal_error":
        cause = f"{first['input']!r} is not implemented, only {first['ctx']['expected']}"
    elif first["type"] != "value_error":
        cause = f"{cause}, not {first['input']!r:.80}"
    return UserError(f"{path}: {place}: {cause}" if place else f"{path}: {cause}")
