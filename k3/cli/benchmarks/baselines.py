"""The sizes that the kernels are measured at, and `transformers`' models of those sizes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.kimi_linear import modeling_kimi_linear

from k3.config import load_recipe
from k3.config.model import ModelConfig
from k3.model.size import measure


@dataclass(frozen=True)
class Scale:
    name: str
    shape: ModelConfig
    context: int
    sequences: int
    """In a training step."""
    slow_sequences: int
    """What `transformers`' KDA is given at a time: it keeps a decay for each pair of tokens."""
    rounds: int


def scales() -> list[Scale]:
    """Without the MTP layer and the vision tower, which the baselines do not have."""
    nano = load_recipe("nano").shape.model_copy(update={"mtp": False, "vision": None})
    medium = {
        "vocab_size": 8192,
        "width": 512,
        "layers": 8,
        "block_size": 4,
        "dense_hidden": 1024,
        "kda": {"heads": 8, "head_dim": 64},
        "mla": {"heads": 8, "q_rank": 192, "kv_rank": 128}
        | {"key_dim": 64, "shared_key_dim": 32, "value_dim": 64},
        "moe": {"experts": 16, "chosen": 2, "shared": 2, "hidden": 256, "latent": 256},
        "mtp": False,
    }
    return [
        Scale("nano", nano, 256, 16, 8, 4),
        Scale("50M", ModelConfig.model_validate(medium), 512, 8, 2, 2),
    ]


def kimi_linear(c: ModelConfig) -> Any:
    """It has no latent width, so its experts are as much narrower as gives the same parameters."""
    hidden = c.moe.hidden * (c.moe.latent or c.width) // c.width
    sizes: dict[str, Any] = {
        "moe_intermediate_size": hidden,
        "num_experts": c.moe.experts,
        "num_experts_per_token": c.moe.chosen,
        "num_shared_experts": c.moe.shared * c.moe.hidden // hidden,
        "first_k_dense_replace": c.dense_layers,
        "q_lora_rank": c.mla.q_rank,
        "kv_lora_rank": c.mla.kv_rank,
        "qk_nope_head_dim": c.mla.key_dim,
        "qk_rope_head_dim": c.mla.shared_key_dim,
        "v_head_dim": c.mla.value_dim,
        "linear_attn_config": {
            "full_attn_layers": [i + 1 for i in range(c.layers) if c.uses_mla(i)],
            "kda_layers": [i + 1 for i in range(c.layers) if not c.uses_mla(i)],
            "num_heads": c.kda.heads,
            "head_dim": c.kda.head_dim,
            "short_conv_kernel_size": c.kda.conv_size,
        },
    }
    config = transformers.KimiLinearConfig(**_common(c, c.dense_hidden), **sizes)
    return transformers.KimiLinearForCausalLM(config)


def llama(c: ModelConfig) -> Any:
    """Of the same width and depth, with the MLP that makes up the active parameters."""
    layer = (measure(c).active - c.vocab_size * c.width) / c.layers
    hidden = 16 * round((layer - 4 * c.width**2) / (3 * c.width) / 16)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_common(c, hidden)))


def _common(c: ModelConfig, hidden: int) -> dict[str, Any]:
    return {
        "vocab_size": c.vocab_size,
        "hidden_size": c.width,
        "intermediate_size": hidden,
        "num_hidden_layers": c.layers,
        "num_attention_heads": c.mla.heads,
        "num_key_value_heads": c.mla.heads,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def training_step(model: Any, batches: list[Tensor]) -> Callable[[], None]:
    """With clipping and fused AdamW, which costs less than our Muon."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        for tokens in batches:
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def their_kda(*inputs: Tensor) -> Tensor:
    """`transformers`' own PyTorch, also where it could hand the work to `fla-core`."""
    chunked = inspect.unwrap(modeling_kimi_linear.chunk_kimi_delta_attention)
    o: Tensor = chunked(*inputs, use_qk_l2norm_in_kernel=True)[0]
    return o
