"""Translation between an official checkpoint's JSON files and our `ModelConfig`."""

import importlib.util
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from k3.chat.images import MAX_FRAMES, MAX_PATCHES, MAX_PATCHES_A_SIDE, MERGE, PATCH
from k3.checkpoint import schema as documents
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
from k3.config.model import KDAConfig, MLAConfig, ModelConfig, MoEConfig, VisionConfig
from k3.errors import UserError

# A model with a part that the official code lacks. Its config.json has a model type of its own,
# so that no other tool takes it for K3 and computes something else.

MODEL_TYPE = "k3_variant"


class Variant(BaseModel):
    model_type: Literal["k3_variant"] = "k3_variant"
    model: ModelConfig
    packed: bool
    k3: Settings
    usage: Usage


def refuse_bundled_code(model: ModelConfig, path: Path) -> None:
    """A checkpoint may name a layer that the user has installed, but never brings its own."""
    for named in filter(None, (model.attention, model.mlp)):
        top = named.partition(":")[0].partition(".")[0]
        if top in sys.stdlib_module_names:
            raise UserError(f"{path}: {named} is no layer")
        spec = importlib.util.find_spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if any(p and Path(p).absolute().is_relative_to(path.parent.absolute()) for p in places):
            raise UserError(
                f"{path}: {named} lies in the checkpoint's folder, and k3 runs no code from there"
            )


# What a checkpoint holds so that `transformers` finds our classes, and never takes its own.

MODULE = "modeling_k3"
SOURCE = '''\
"""For `trust_remote_code=True`. The code is in the installed k3 package."""

from k3.checkpoint.huggingface.config import K3Config, K3TextConfig
from k3.checkpoint.huggingface.model import K3ForCausalLM, K3ForConditionalGeneration
'''
REFUSAL = "this is Kimi K3, not Kimi Linear: import k3 first, or pass trust_remote_code=True"


def options(*, vision: bool) -> dict[str, Any]:
    if vision:
        return _auto_map("K3Config", "K3ForConditionalGeneration")
    # A text-only K3 has Kimi Linear's model type, so the library's own class would take it and
    # ignore all that K3 added. That class rejects this value, and quotes it, as it is built.
    return _auto_map("K3TextConfig", "K3ForCausalLM") | {"experts_implementation": REFUSAL}


def write_module(folder: Path) -> None:
    (folder / f"{MODULE}.py").write_text(SOURCE)


def _auto_map(config: str, model: str) -> dict[str, Any]:
    classes = {"AutoConfig": config, "AutoModelForCausalLM": model}
    return {"auto_map": {auto: f"{MODULE}.{name}" for auto, name in classes.items()}}


# How `k3.chat.images` reads a picture, for vLLM, which refuses a vision model without it.

PREPROCESSOR = "preprocessor_config.json"

_SETTINGS = {
    "patch_size": PATCH,
    "merge_kernel_size": MERGE,
    "temporal_merge_kernel_size": MAX_FRAMES,
    "in_patch_limit": MAX_PATCHES,
    "in_patch_limit_each_frame": None,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": MAX_PATCHES_A_SIDE,
    "fixed_output_tokens": None,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
}


def write_preprocessor(folder: Path) -> None:
    (folder / PREPROCESSOR).write_text(json.dumps({"media_proc_cfg": _SETTINGS}, indent=2) + "\n")


# Translation between an official config.json and our `ModelConfig`.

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
        document |= options(vision=description.model.vision is not None)
        write_module(folder)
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
