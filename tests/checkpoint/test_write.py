import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from k3.checkpoint import convert, load, read_config, save
from k3.errors import UserError
from k3.model import Quantization

QAT = Quantization(weights=True, activations=True)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("shard_bytes", [30_000, 5e9])
@pytest.mark.parametrize(
    "changes",
    [{}, {"sighted": True, "image_token": 7}, {"mla_layers": (0,), "mtp": False, "situ": None}],
)
def test_a_saved_model_loads_as_itself(build, tmp_path, changes, shard_bytes):
    model = build(**changes)
    save(model, tmp_path, shard_bytes=shard_bytes)
    loaded = load(tmp_path)
    assert loaded.config == read_config(tmp_path) == model.config
    assert not loaded.training and all(p.requires_grad for p in loaded.parameters())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("keep_packed", [False, True])
def test_a_packed_model_gives_the_logits_that_qat_trained(build, tokens, tmp_path, keep_packed):
    model = build()
    unrounded = model.logits(tokens)
    model.quantize(QAT)
    save(model, tmp_path, packed=True)
    loaded = load(tmp_path, keep_packed=keep_packed)
    assert loaded.precision == QAT
    assert torch.equal(loaded.logits(tokens), model.logits(tokens))
    assert not torch.allclose(loaded.logits(tokens), unrounded)


def test_only_routed_experts_are_packed_those_of_the_mtp_layer_too(build, tmp_path):
    save(build(), tmp_path, packed=True)
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name for name, tensor in tensors.items() if tensor.dtype == torch.uint8} == {
        f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight_{kind}"
        for layer in (1, 2, 3)
        for expert in range(4)
        for matrix in ("w1", "w2", "w3")
        for kind in ("packed", "scale")
    }
    assert "model.layers.3.shared_head.norm.weight" in tensors


def test_experts_are_packed_while_they_are_read(build, tokens, tmp_path):
    model = build()
    save(model, tmp_path / "plain")
    loaded = load(tmp_path / "plain", keep_packed=True)
    assert not [name for name, _ in loaded.named_parameters() if ".experts." in name]
    model.quantize(Quantization(weights=True))
    save(loaded, tmp_path / "unpacked")
    for candidate in (loaded, load(tmp_path / "unpacked")):
        assert torch.equal(candidate.logits(tokens), model.logits(tokens))


def test_the_drafts_fusion_survives_where_other_tools_do_not_look(build, tmp_path):
    model = build()
    model.mtp.add_fusion()
    model.mtp.fuse.weight.data.normal_()
    save(model, tmp_path / "draft")
    convert(tmp_path / "draft", tmp_path / "release")
    assert torch.equal(load(tmp_path / "release").mtp.fuse.weight, model.mtp.fuse.weight)
    (weights,) = (tmp_path / "release").glob("*.safetensors")
    assert not [name for name in load_file(weights) if "fuse" in name]


def test_saving_over_another_model_gives_the_bytes_of_a_fresh_save(build, tmp_path):
    earlier = build(sighted=True)
    earlier.mtp.add_fusion()
    save(earlier, tmp_path / "used", shard_bytes=30_000)
    save(build(), tmp_path / "used")
    save(build(), tmp_path / "fresh")
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")


def test_shards_keep_to_their_size_and_the_index_finds_each_tensor(build, tmp_path):
    save(build(), tmp_path, shard_bytes=50_000)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 3 and max(file.stat().st_size for file in files) <= 50_000
    homes = {name: file.name for file in files for name in load_file(file)}
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == homes
    assert files[0].stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_conversion_takes_the_tokenizer_and_card_and_leaves_pickles_and_code(build, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    save(build(), source)
    taken = {"tokenizer.json", "tiktoken.model", "tokenization_kimi.py", "README.md", "LICENSE"}
    left = {"pytorch_model.bin", "modeling_kimi_linear.py", "manifest.json"}
    for name in taken | left:
        (source / name).write_text("raise SystemExit")
    convert(source, copy)
    assert {path.name for path in copy.iterdir()} & (taken | left) == taken


def test_conversion_overwrites_nothing(build, tmp_path):
    save(build(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not an empty folder"):
        convert(tmp_path, tmp_path)
    assert contents(tmp_path) == before


def test_a_faulty_source_is_refused_before_anything_is_written(build, edit, tmp_path):
    save(build(), tmp_path / "source")
    edit(tmp_path / "source/model.safetensors", lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(UserError, match=r"lm_head\.weight"):
        convert(tmp_path / "source", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


MEASURE = """
import re, sys
from pathlib import Path
from k3.checkpoint import convert, load

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

folder = Path(sys.argv[1])
load(folder / "small", keep_packed=True)
start = peak()
convert(folder / "large", folder / "copy", shard_bytes=8e6)
print(peak() - start)
load(folder / "large", keep_packed=True)
print(peak() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_streaming_holds_about_one_shard_and_a_packed_load_about_its_result(build, tmp_path):
    moe = {"experts": 64, "chosen": 2, "shared": 1, "hidden": 512, "latent": 256}
    save(build(), tmp_path / "small")
    save(build(moe=moe, layers=2, mtp=False), tmp_path / "large")
    assert (tmp_path / "large/model.safetensors").stat().st_size > 100e6
    command = [sys.executable, "-c", MEASURE, tmp_path]
    converting, loading = map(int, subprocess.check_output(command).split())
    print(f"converting: {converting / 1e6:.1f} MB, loading packed: {loading / 1e6:.1f} MB")
    assert converting < 2 * 8e6
    assert loading < 35e6
