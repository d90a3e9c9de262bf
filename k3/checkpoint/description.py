"""Translation between an official config.json and our `ModelConfig`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from k3.checkpoint import documents
from k3.checkpoint.huggingface import pointers
from k3.checkpoint.preprocessor import write_preprocessor
from k3.checkpoint.schema import (
    KDAOptions,
    Kind,
    MultimodalOptions,
    MXFP4Weights,
    Settings,
    TextOptions,
    Usage,
    VisionOptions,
)
from k3.checkpoint.variant import MODEL_TYPE, Variant, refuse_bundled_code
from k3.config.model import KDAConfig, MLAConfig, ModelConfig, MoEConfig, VisionConfig
from k3.errors import UserError

CONFIG = "config.json"

MXFP4: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "weights": MXFP4Weights().model_dump()
            | {"dynamic": False, "scale_dtype": "torch.uint8"},
            "input_activations": None,
            "output_activations": None,
        }
    },
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
}
# Without a vision tower vLLM goes by `ignore`, and would take the latent projections for MXFP4.
TEXT_MXFP4 = MXFP4 | {"ignore": [*MXFP4["ignore"], "re:.*routed_expert_(down|up)_proj.*"]}


@dataclass(frozen=True)
class Description:
    """All that config.json says about a checkpoint."""

    model: ModelConfig
    packed: bool
    settings: Settings
    usage: Usage

    @property
    def is_kimi_linear(self) -> bool:
        """Whether the model uses nothing that K3 added, so that Kimi Linear's code computes it."""
        model = self.model
        parts = (model.block_size, model.situ, model.moe.latent, model.mtp, model.vision)
        gates = (model.kda.gate_bound, model.kda.full_rank_gate, model.mla.output_gate)
        rounding = (self.packed, self.settings.mxfp4_weights, self.settings.mxfp8_activations)
        return not any((*parts, *gates, *rounding, *model.foreign_parts))


def read_config(folder: str | Path) -> ModelConfig:
    """The shape of the model in a checkpoint, without opening its weights."""
    return read_description(Path(folder)).model


def read_description(folder: Path) -> Description:
    if not folder.is_dir():
        raise UserError(f"{folder}: not a folder; a checkpoint is the folder that holds {CONFIG}")
    path = folder / CONFIG
    document = documents.parse(documents.read_bytes(path), path)
    if document.get("model_type") != MODEL_TYPE:
        return _from_official(document, path)
    variant = documents.check(Variant, document, path)
    refuse_bundled_code(variant.model, path)
    return Description(variant.model, variant.packed, variant.k3, variant.usage)


def write_description(description: Description, folder: Path) -> None:
    document = _to_official(description)
    if description.model.foreign_parts:
        document = Variant(
            model=description.model,
            packed=description.packed,
            k3=description.settings,
            usage=description.usage,
        ).model_dump(mode="json")
    elif not description.is_kimi_linear:
        document |= pointers.options(vision=description.model.vision is not None)
        pointers.write_module(folder)
    if description.model.vision:
        write_preprocessor(folder)
    (folder / CONFIG).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")


def _from_official(document: dict[str, Any], path: Path) -> Description:
    whole = None
    if documents.check(Kind, document, path).model_type == "kimi_k3":
        whole = documents.check(MultimodalOptions, document, path)
    text = whole.text_config if whole else documents.check(TextOptions, document, path)
    try:
        model = _model(text, whole)
    except ValidationError as error:
        raise documents.explain(error, path) from None
    packed = bool(text.quantization_config or (whole and whole.quantization_config))
    usage = Usage.model_validate(text.model_dump(include=set(Usage.model_fields)))
    return Description(model, packed, text.k3, usage)


def _to_official(description: Description) -> dict[str, Any]:
    model = description.model
    text = _text_options(description).model_dump(mode="json", exclude_none=True)
    # Tools disagree on the default of q_lora_rank, so it is written even when null.
    text |= {"architectures": ["KimiLinearForCausalLM"], "q_lora_rank": model.mla.q_rank}
    if description.packed:
        text["quantization_config"] = MXFP4 if model.vision else TEXT_MXFP4
    if model.vision is None:
        return text
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": text,
        "vision_config": _vision_options(model.vision, model.width).model_dump(mode="json"),
        "media_placeholder_token_id": model.placeholder,
        "image_placeholder": "<|kimi_image_placeholder|>",
        "ignore_index": -100,
        "tie_word_embeddings": False,
        **description.usage.model_dump(exclude={"max_position_embeddings"}, exclude_none=True),
    }


def _model(text: TextOptions, whole: MultimodalOptions | None) -> ModelConfig:
    kda = text.linear_attn_config
    model = ModelConfig(
        vocab_size=text.vocab_size,
        width=text.hidden_size,
        layers=text.num_hidden_layers,
        dense_layers=text.first_k_dense_replace,
        dense_hidden=text.intermediate_size,
        block_size=text.attn_res_block_size,
        situ=text.situ,
        norm_eps=text.rms_norm_eps,
        mtp=bool(text.num_nextn_predict_layers),
        kda=KDAConfig(
            heads=kda.num_heads,
            head_dim=kda.head_dim,
            conv_size=kda.short_conv_kernel_size,
            gate_bound=kda.gate_lower_bound,
            full_rank_gate=kda.use_full_rank_gate,
        ),
        mla=MLAConfig(
            heads=text.num_attention_heads,
            q_rank=text.q_lora_rank,
            kv_rank=text.kv_lora_rank,
            key_dim=text.qk_nope_head_dim,
            shared_key_dim=text.qk_rope_head_dim,
            value_dim=text.v_head_dim,
            output_gate=text.mla_use_output_gate,
        ),
        moe=MoEConfig(
            experts=text.num_experts,
            chosen=text.num_experts_per_token,
            shared=text.num_shared_experts,
            hidden=text.moe_intermediate_size,
            latent=text.routed_expert_hidden_size,
            latent_norm=text.latent_moe_use_norm,
            renormalize=text.moe_renormalize,
            scale=text.routed_scaling_factor,
        ),
        vision=_vision(whole.vision_config) if whole else None,
    )
    # What equals the default stays unstated, so that a recipe's model reads back as itself.
    mla_layers = tuple(sorted(layer - 1 for layer in kda.full_attn_layers))
    if mla_layers != tuple(filter(model.uses_mla, range(model.layers))):
        model = model.model_copy(update={"mla_layers": mla_layers})
    if whole and whole.media_placeholder_token_id != model.placeholder:
        model = model.model_copy(update={"image_token": whole.media_placeholder_token_id})
    return model


def _vision(vision: VisionOptions) -> VisionConfig:
    return VisionConfig(
        layers=vision.vt_num_hidden_layers,
        width=vision.vt_hidden_size,
        heads=vision.vt_num_attention_heads,
        qkv_width=vision.qkv_hidden_size,
        hidden=vision.vt_intermediate_size,
        positions=(vision.init_pos_emb_height, vision.init_pos_emb_width),
        projector_eps=vision.projector_ln_eps,
    )


def _text_options(description: Description) -> TextOptions:
    model = description.model
    kda, mla, moe = model.kda, model.mla, model.moe
    layers = range(model.layers)
    return TextOptions(
        model_type="kimi_linear",
        vocab_size=model.vocab_size,
        hidden_size=model.width,
        intermediate_size=model.dense_hidden,
        num_hidden_layers=model.layers,
        first_k_dense_replace=model.dense_layers,
        num_nextn_predict_layers=1 if model.mtp else 0,
        attn_res_block_size=model.block_size,
        rms_norm_eps=model.norm_eps,
        hidden_act="situ" if model.situ else "silu",
        activation_situ_beta=model.situ[0] if model.situ else None,
        activation_situ_linear_beta=model.situ[1] if model.situ else None,
        linear_attn_config=KDAOptions(
            num_heads=kda.heads,
            head_dim=kda.head_dim,
            short_conv_kernel_size=kda.conv_size,
            kda_layers=[layer + 1 for layer in layers if not model.uses_mla(layer)],
            full_attn_layers=[layer + 1 for layer in layers if model.uses_mla(layer)],
            gate_lower_bound=kda.gate_bound,
            use_full_rank_gate=kda.full_rank_gate,
        ),
        num_attention_heads=mla.heads,
        num_key_value_heads=mla.heads,
        q_lora_rank=mla.q_rank,
        kv_lora_rank=mla.kv_rank,
        qk_nope_head_dim=mla.key_dim,
        qk_rope_head_dim=mla.shared_key_dim,
        v_head_dim=mla.value_dim,
        mla_use_output_gate=mla.output_gate,
        num_experts=moe.experts,
        num_experts_per_token=moe.chosen,
        num_shared_experts=moe.shared,
        moe_intermediate_size=moe.hidden,
        routed_expert_hidden_size=moe.latent,
        latent_moe_use_norm=moe.latent_norm,
        moe_renormalize=moe.renormalize,
        routed_scaling_factor=moe.scale,
        k3=description.settings,
        **description.usage.model_dump(),
    )


def _vision_options(vision: VisionConfig, text_width: int) -> VisionOptions:
    return VisionOptions(
        vt_num_hidden_layers=vision.layers,
        vt_hidden_size=vision.width,
        vt_num_attention_heads=vision.heads,
        vt_intermediate_size=vision.hidden,
        qkv_hidden_size=vision.qkv_width,
        init_pos_emb_height=vision.positions[0],
        init_pos_emb_width=vision.positions[1],
        mm_hidden_size=vision.width,
        text_hidden_size=text_width,
        projector_ln_eps=vision.projector_eps,
    )
