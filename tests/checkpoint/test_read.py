import pytest
import torch

from k3.checkpoint import load, read_config, save
from k3.errors import UserError

NORM = "language_model.model.norm.weight"
A_LOG = "language_model.model.layers.0.self_attn.A_log"
SCALE = "language_model.model.layers.1.block_sparse_moe.experts.3.w2.weight_scale"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(build, tmp_path):
    save(build(sighted=True), tmp_path, packed=True)
    return tmp_path


@pytest.fixture
def sharded(build, tmp_path):
    save(build(sighted=True), tmp_path / "model", shard_bytes=100_000)
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (SCALE, None, "missing"),
        ("language_model.model.layers.9.mlp.up_proj.weight", torch.ones(1), "unexpected"),
        (NORM, torch.ones(1), r"shape \[1\]; config.json implies \[32\]"),
        (NORM, torch.ones(32, dtype=torch.uint8), "not floating-point"),
        (NORM, torch.ones(32).to(torch.float8_e4m3fn), "F8_E4M3"),
        (SCALE, torch.ones(32, 2), "not uint8"),
        (A_LOG, torch.ones(1), "shape"),
        (A_LOG, torch.ones(16), "more than the 2 values"),
    ],
)
def test_a_faulty_tensor_is_named(folder, edit, name, tensor, cause):
    edit(
        folder / "model.safetensors",
        lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}),
    )
    with pytest.raises(UserError, match=cause) as caught:
        load(folder)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("kept", "cause"), [(-1, r"weight_scale is truncated"), (100, "cut off"), (0, "cut off")]
)
def test_a_truncated_file_is_named(folder, kept, cause):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=rf"model\.safetensors: .*{cause}"):
        load(folder)


def test_a_pickle_is_not_taken_for_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickles are never read"):
        load(folder)


def test_a_missing_shard_is_named(sharded):
    shard = min(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name}: missing"):
        load(sharded)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside_its_folder(sharded, edit, absolute):
    shard = min(sharded.glob("*.safetensors"))
    outside = shard.rename(sharded.parent / shard.name)
    home = str(outside) if absolute else f"../{shard.name}"

    def redirect(index):
        homes = index["weight_map"]
        homes.update({name: home for name in homes if homes[name] == shard.name})

    edit(sharded / INDEX, redirect)
    with pytest.raises(UserError, match="not a safetensors file in this folder"):
        load(sharded)


def test_an_index_must_agree_with_its_shards(sharded, edit):
    edit(sharded / INDEX, lambda index: index["weight_map"].pop(NORM))
    with pytest.raises(UserError, match=f"holds {NORM}"):
        load(sharded)


def test_a_hub_cache_of_links_loads(sharded, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for path in sharded.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    assert torch.equal(load(tmp_path / "snapshot").norm.weight, load(sharded).norm.weight)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("model_type", "llama"),
        ("tie_word_embeddings", True),
        ("text_config.hidden_act", "gelu"),
        ("text_config.hidden_size", "wide"),
        ("text_config.mla_use_nope", False),
        ("text_config.num_expert_group", 8),
        ("text_config.num_key_value_heads", 1),
        ("text_config.num_nextn_predict_layers", 2),
        ("text_config.attention_bias", True),
        ("text_config.rope_scaling", {"type": "yarn"}),
        ("text_config.an_option_of_next_year", 3),
        ("text_config.linear_attn_config.gate_lower_bound", -9.0),
        ("text_config.linear_attn_config.kda_layers", [0, 1]),
        ("text_config.linear_attn_config.full_attn_layers", [2, 3]),
        ("text_config.quantization_config.quant_method", "fp8"),
        ("text_config.quantization_config.config_groups.group_0.input_activations", {"bits": 8}),
        ("text_config.k3.format", 2),
        ("vision_config.patch_size", 16),
        ("vision_config.merge_kernel_size", [4, 4]),
    ],
)
def test_an_option_that_is_not_implemented_is_named(folder, edit, place, value):
    *parents, key = place.split(".")

    def change(options):
        for parent in parents:
            options = options[parent]
        options[key] = value

    edit(folder / "config.json", change)
    with pytest.raises(UserError, match=rf"config\.json: .*{key}"):
        read_config(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads(folder, encoding):
    before, path = read_config(folder), folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_config(folder) == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": ', "not valid JSON.*line 1"),
        ("[]", "expected a JSON object"),
        ('{"a": 1, "a": 2}', "the key a appears twice"),
        ("{}", "model_type is missing"),
    ],
)
def test_a_broken_config_is_named(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=rf"config\.json: {cause}"):
        load(tmp_path)
