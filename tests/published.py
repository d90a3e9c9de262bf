"""Tiny random models in the folders that `transformers` writes, with a real tokenizer.

Tests get them from the fixtures `published` and `architecture`.
"""

import functools
from pathlib import Path

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
STOP_IDS = [2, 0]
VOCABULARY = 384
TEXT = """system user assistant tool
You are a helpful assistant. What is the sum of 12 and 30? The answer is 42.
Please write a short reply to the question, and say thank you. Hello there, how are you today?
{"name": "search", "arguments": {"query": "the weather in the north"}}
"""

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    # Large enough that attention is far from uniform, so that a wrong mask or position shows.
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

ARCHITECTURES = {
    # Dense, with grouped queries and tied embeddings.
    "llama": _HEADS | {"tie_word_embeddings": True},
    # Learned positions, transposed projections and dropout.
    "gpt2": {"num_attention_heads": 4},
    # A bias in the head.
    "phi": _HEADS,
    # Sliding windows, and soft caps on the attention's and the head's logits.
    "gemma2": _HEADS
    | _WINDOWS
    | {"head_dim": 8, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0},
    # Experts, and scaled logits.
    "granitemoe": _HEADS | _EXPERTS | {"logits_scaling": 2.0},
    # Attention sinks, and transposed experts with biases.
    "gpt_oss": _HEADS | _WINDOWS | _EXPERTS | {"head_dim": 8, "max_position_embeddings": 131072},
    # Latent attention, a dense first layer and shared experts.
    "deepseek_v3": _HEADS
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"n_group": 1, "topk_group": 1},
    # ALiBi, in attention code of its own.
    "bloom": {"num_attention_heads": 4},
    # A hybrid with convolutions.
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    # A hybrid with a gated delta rule.
    "qwen3_5_text": _HEADS
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    # No attention and no MLP.
    "mamba": {"state_size": 4},
}
RUN_APART = {"bloom", "lfm2", "qwen3_5_text", "mamba"}
"""Those whose sequences cannot share a row."""


@functools.cache
def _vocabulary() -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


def write(
    folder: Path, architecture="llama", *, template: str | None = CHATML, seed=0, **changes
) -> Path:
    """`changes` are keys of the architecture's config."""
    import torch
    import transformers
    from tokenizers import Tokenizer

    options = SHAPE | ARCHITECTURES.get(architecture, _HEADS) | changes
    config = transformers.AutoConfig.for_model(architecture, **options)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        pad_token=SPECIAL_TOKENS[0],
        bos_token=SPECIAL_TOKENS[1],
        eos_token=SPECIAL_TOKENS[2],
        chat_template=template,
    ).save_pretrained(folder)
    return folder
