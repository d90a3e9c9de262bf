"""AWQ and MXFP4 exports, as `transformers` and `compressed-tensors` unpack them."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.config import load_site
from k3.errors import UserError
from k3.model import eagle
from k3.pipeline import proof
from k3.pipeline.export import ExportOptions, export_model
from tests.published import TEXT


def export(source, folder, format, **options):
    return export_model(load_site(), source, folder, ExportOptions(format, **options))


def unpacked(folder):
    config = CompressedTensorsConfig(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config
    )


def packed(source, folder):
    model = checkpoint.load(source)
    model.draft = eagle.Eagle(eagle.EagleShape(32, 384, 384, model.tap_layers, 2048))
    for weight in model.draft.parameters():
        weight.data.fill_(0.01)
    checkpoint.save(model, folder, packed=True)
    load_renderer(source).save(folder)
    return folder


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_awq_beats_plain_rounding_where_channels_stand_out(published, edit, tmp_path, kind):
    def with_outliers(state):
        """The same function, with a few large inputs that meet small weights."""
        readers = {"input": ("q_proj", "k_proj", "v_proj"), "post_attention": ("gate", "up_proj")}
        for name, weight in state.items():
            if name.endswith("layernorm.weight"):
                weight[::8] *= 12
            elif weight.dim() == 2 and any(own in name for own in sum(readers.values(), ())):
                weight[:, ::8] /= 12

    source = shutil.copytree(published(kind), tmp_path / "source")
    edit(source / "model.safetensors", with_outliers)
    rows = [
        {"prompt": f"{line} {n}", "completion": line}
        for n in range(30)
        for line in TEXT.splitlines()
    ]
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    result = export(source, out := tmp_path / "out", "awq", data=str(data))
    assert 0 < result.kl < 0.5 * result.metrics["plain_kl"]
    assert result.unexplained_kl < 1e-8 and result.conversations == 8
    weight = unpacked(out).model.layers[0].mlp.down_proj.weight
    assert max(len(group.unique()) for group in weight.view(-1, 32)) <= 16
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (out, source)]
    assert sizes[0] < 0.45 * sizes[1]


def test_awq_calibrates_on_the_models_own_text_where_there_is_no_data(
    published, tmp_path, monkeypatch
):
    monkeypatch.setattr(proof, "CALIBRATION_TOKENS", 512)
    monkeypatch.setattr(proof, "PASSAGE_TOKENS", 32)
    assert export(published(), tmp_path / "out", "awq").unexplained_kl < 1e-8
    assert "by AWQ on " in (tmp_path / "out/README.md").read_text()


def test_mxfp4_keeps_every_value_and_the_draft(published, tmp_path):
    source = packed(published(), tmp_path / "source")
    result = export(source, out := tmp_path / "out", "mxfp4")
    assert result.same_replies == result.same_ids == result.conversations
    theirs = unpacked(out).state_dict()
    for name, weight in checkpoint.load(source).plain_weights(rounded=True):
        assert torch.equal(theirs[name], weight), name
    for name in ("eagle3/config.json", "eagle3/model.safetensors"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_what_cannot_be_packed_is_refused(build, published, tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "CALIBRATION_TOKENS", 64)
    monkeypatch.setattr(proof, "PASSAGE_TOKENS", 16)
    checkpoint.save(build(), tmp_path / "k3")
    for source, format, cause in [
        (tmp_path / "k3", "awq", "for published models"),
        (published("gpt2"), "awq", "has attn.c_attn"),
        (published("gemma2"), "awq", "its norms are not Llama's"),
        (published(), "mxfp4", "not rounded"),
        (packed(published(), tmp_path / "dense"), "awq", "already"),
        (packed(published("granitemoe"), tmp_path / "experts"), "mxfp4", "plain linear layers"),
    ]:
        with pytest.raises(UserError, match=cause):
            export(source, tmp_path / "out", format, proof=False)
        assert not (tmp_path / "out").exists()


@pytest.mark.real
def test_awq_on_smollm2_has_at_most_four_fifths_of_plain_roundings_kl(tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "CALIBRATION_TOKENS", 2048)
    result = export(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "out", "awq")
    print(result.markdown())
    assert result.kl <= 0.8 * result.metrics["plain_kl"]
