"""The folders of published models: what is refused, and what is kept."""

import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from k3 import checkpoint
from k3.checkpoint import hub
from k3.checkpoint.published import check, parameter_counts
from k3.config.compute import ParallelConfig
from k3.config.model import LoRAConfig
from k3.errors import UserError
from k3.model import Quantization
from tests.published import CHATML

TOKENS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published(), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llamma"}, "knows no 'llamma'"),
        ({"model_type": "t5"}, "t5 is no causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "stored as gptq"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
        ({"hidden_size": -32}, "config.json: "),
        ({"hidden_act": "nothing"}, "config.json: .*nothing"),
        ({"num_hidden_layers": 3}, "missing model.layers.2"),
        ({"intermediate_size": 96}, "misshapen model.layers.0.mlp.down_proj.weight"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is over the limit of 1,024"),
        ({"vocab_size": 10**12}, "vocab_size is over the limit"),
        ({"vocab_size": 10**7}, "implies 320018592 weights"),
        ({"is_causal": False}, "is not causal"),
        ({"k3": {"format": 2}}, "format: 2 is not implemented"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(UserError, match=cause):
        checkpoint.load(folder)


def test_pickles_and_cut_files_are_refused(folder):
    weights = folder / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(UserError, match="truncated"):
        checkpoint.load(folder)
    weights.unlink()
    with pytest.raises(UserError, match="pickles are never read"):
        checkpoint.load(folder)


def test_configs_as_editors_save_them_read_like_clean_ones(folder, tmp_path):
    wanted = checkpoint.load(folder).logits(TOKENS)
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    model = checkpoint.load(folder)
    assert torch.equal(model.logits(TOKENS), wanted)
    assert model.module.generation_config.eos_token_id == [2, 0]
    checkpoint.export(folder, tmp_path / "out")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert plain.generation_config.eos_token_id == [2, 0]


CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_the_user_asks(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    wanted, mark = checkpoint.load(folder).logits(TOKENS), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit(folder / "config.json", auto_map=classes)
    checkpoint.load(folder)
    edit(folder / "config.json", model_type="own", trust_remote_code=True)
    with pytest.raises(UserError, match=r"base\.trust_remote_code"):
        checkpoint.load(folder)
    assert not mark.exists()
    monkeypatch.setenv(hub.TRUST, "1")
    checkpoint.convert(folder, tmp_path / "copy")
    checkpoint.save(checkpoint.load(tmp_path / "copy"), tmp_path / "saved")
    torch.testing.assert_close(checkpoint.load(tmp_path / "saved").logits(TOKENS), wanted)
    assert mark.exists()


@pytest.mark.parametrize(
    ("kind", "changes", "asked", "cause"),
    [
        ("llama", {}, {"parallel": ParallelConfig(pipeline=2)}, "parallel.pipeline"),
        ("granitemoe", {}, {"parallel": ParallelConfig(expert=2)}, "parallel.expert"),
        ("llama", {}, {"loras": [LoRAConfig(targets=["experts"])]}, "nothing among experts"),
        ("llama", {}, {"loras": [LoRAConfig(quantize_base=True)]}, "quantize_base"),
        ("mamba", {}, {"qat": Quantization(True)}, "has neither"),
        (
            "llama",
            {"intermediate_size": 48},
            {"qat": Quantization(True)},
            "down_proj.weight has 48",
        ),
        ("granitemoe", {}, {"qat": Quantization(True, True)}, "qat.activations"),
    ],
)
def test_the_config_alone_shows_what_a_recipe_cannot_ask(
    published, tmp_path, kind, changes, asked, cause
):
    shutil.copy(published(kind) / "config.json", tmp_path)
    edit(tmp_path / "config.json", **changes)
    check(tmp_path, ParallelConfig(data=2), loras=[LoRAConfig()])
    with pytest.raises(UserError, match=cause):
        check(tmp_path, **asked)


def test_a_copy_keeps_every_bit_the_template_and_the_licence(folder, tmp_path):
    halved = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(halved, folder / "model.safetensors", {"format": "pt"})
    (folder / "LICENSE").write_text("terms")
    checkpoint.convert(folder, out := tmp_path / "out", shard_bytes=30_000)
    shards = [load_file(path) for path in out.glob("*.safetensors")]
    copied = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(copied, halved, atol=0, rtol=0)
    assert len(shards) > 1 and (out / "LICENSE").read_text() == "terms"
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML
    assert checkpoint.load(out).embed_tokens.weight.dtype == torch.float32


def test_generation_settings_that_the_library_would_not_write_are_kept(folder, tmp_path):
    edit(folder / "generation_config.json", do_sample=False, temperature=0.3)
    checkpoint.save(checkpoint.load(folder), tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.3


def test_plain_transformers_never_takes_a_packed_folder_for_a_whole_model(folder, tmp_path):
    checkpoint.save(checkpoint.load(folder), tmp_path / "out", packed=True)
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_idle_experts_and_an_untied_table_are_not_active(published):
    total, active = parameter_counts(published("granitemoe"))
    assert total == AutoModelForCausalLM.from_pretrained(published("granitemoe")).num_parameters()
    assert total - active == 2 * (4 - 2) * 3 * 32 * 64 + 384 * 32
