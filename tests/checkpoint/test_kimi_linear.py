"""K3's predecessor, against its implementation in `transformers`."""

import json

import pytest
import torch
import transformers

from k3 import auto_classes
from k3.checkpoint import load, read_config, save
from k3.model import Cache
from k3.model.size import measure
from k3.records.batch import Batch

TOKENS = torch.randint(0, 300, (2, 45), generator=torch.Generator().manual_seed(0))


def released_config(layers, mla_layers, kda_heads, kda_head_dim, **sizes):
    """In the spelling of the 48B model's repository."""
    return sizes | {
        "architectures": ["KimiLinearForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_kimi.KimiLinearConfig"},
        "model_type": "kimi_linear",
        "num_hidden_layers": layers,
        "linear_attn_config": {
            "full_attn_layers": mla_layers,
            "kda_layers": [layer for layer in range(1, layers + 1) if layer not in mla_layers],
            "num_heads": kda_heads,
            "head_dim": kda_head_dim,
            "short_conv_kernel_size": 4,
        },
        "first_k_dense_replace": 1,
        "head_dim": 72,
        "hidden_act": "silu",
        "mla_use_nope": True,
        "model_max_length": 1048576,
        "moe_renormalize": True,
        "num_expert_group": 1,
        "num_shared_experts": 1,
        "q_lora_rank": None,
        "rope_scaling": None,
        "rope_theta": 10000.0,
        "routed_scaling_factor": 2.446,
        "use_grouped_topk": True,
    }


SMALL = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "num_experts": 4,
    "num_experts_per_token": 2,
    "bos_token_id": 44,
    "eos_token_id": 46,
    "pad_token_id": 299,
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def theirs():
    config = transformers.KimiLinearConfig(
        **SMALL,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_num_heads=2,
        linear_head_dim=16,
    )
    model = transformers.KimiLinearForCausalLM(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model


def assert_agrees(ours, theirs):
    print(f"largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_what_transformers_saves_gives_its_logits(theirs, tmp_path):
    theirs.save_pretrained(tmp_path)
    assert_agrees(load(tmp_path).logits(TOKENS), theirs(TOKENS).logits)


def test_extreme_gates_agree_in_the_full_pass_and_in_decoding(theirs, tmp_path, kernels):
    for name, parameter in theirs.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(2)
        elif name.endswith("dt_bias"):
            # From a channel that never forgets to one whose log-decay is −220 a token.
            parameter.copy_(torch.linspace(-30, 30, 16).repeat(2))
    theirs.save_pretrained(tmp_path)
    ours, cache = load(tmp_path), Cache(2, torch.device("cpu"))

    # Token by token, because sums of such decays cost their chunked form its precision.
    expected, decoded, past = [], [], None
    for tokens in TOKENS.split(1, dim=1):
        output = theirs(tokens, cache=past, use_cache=True)
        expected.append(output.logits)
        past, batch = output.cache, Batch.of(tokens.tolist())
        decoded.append(ours.lm_head(ours(batch, cache.extend(batch.cu_seqlens)).hidden))
    assert_agrees(ours.logits(TOKENS), torch.cat(expected, 1))
    assert_agrees(torch.stack(decoded, 1), torch.cat(expected, 1))


def test_the_repositorys_own_names_and_options_load(theirs, edit, tmp_path):
    def rename_dense_mlp(tensors):
        for name in [name for name in tensors if ".0.block_sparse_moe." in name]:
            tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)

    theirs.save_pretrained(tmp_path)
    edit(tmp_path / "model.safetensors", rename_dense_mlp)
    (tmp_path / "config.json").write_text(json.dumps(released_config(3, [2], 2, 16, **SMALL)))
    assert_agrees(load(tmp_path).logits(TOKENS), theirs(TOKENS).logits)


def test_transformers_reads_back_what_we_save_with_its_own_class(theirs, tmp_path):
    theirs.save_pretrained(tmp_path / "theirs")
    save(load(tmp_path / "theirs"), tmp_path / "ours", shard_bytes=100_000)
    auto_classes.install()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert type(again) is transformers.KimiLinearForCausalLM
    assert torch.equal(again(TOKENS).logits, theirs(TOKENS).logits)


def test_the_48b_shape_has_as_many_parameters_as_in_transformers(tmp_path):
    config = transformers.KimiLinearConfig()
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        tensors = transformers.KimiLinearForCausalLM(config).state_dict().values()
    assert measure(read_config(tmp_path)).total == sum(t.numel() for t in tensors) > 48e9
