"""GGUF exports. Those marked `real` fetch llama.cpp's converter, and run in llama.cpp itself."""

import ctypes
import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from k3 import checkpoint
from k3.chat import ChatFormat, load_renderer, train_tokenizer
from k3.checkpoint import gguf, hub
from k3.cli.main import main
from k3.config import load_recipe, load_site
from k3.config.compute import Compute
from k3.errors import UserError
from k3.model import Quantization
from k3.pipeline.export import ExportOptions, export_model
from tests.published import TEXT


def export(source, folder, type=None):
    return export_model(load_site(), source, folder, ExportOptions("gguf", type))


def types(folder):
    tensors = sys.modules["gguf"].GGUFReader(folder / gguf.FILE).tensors
    return {tensor.name: tensor.tensor_type.name for tensor in tensors}


@pytest.fixture
def k3_folder(build, tmp_path):
    def write(*, rounded=False, **changes):
        chat = ChatFormat(train_tokenizer([TEXT], 560), "short")
        model = build(vocab_size=560, dense_hidden=64, **changes)
        model.quantize(Quantization(rounded, rounded))
        checkpoint.save(model, tmp_path / "k3", packed=rounded)
        chat.save(tmp_path / "k3")
        return tmp_path / "k3"

    return write


def test_plan_and_export_name_a_shape_that_llama_cpp_cannot_run(k3_folder, tmp_path, capsys):
    for name in ("smoke", "pico", "nano", "one-gpu", "one-node", "k3-2.8t"):
        assert gguf.objections(load_recipe(name).model) == []
    main(["plan", "smoke", "--set", "model.kda.heads=4", "--json"])
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert any("llama.cpp" in text and "model.kda.heads" in text for text in warnings)
    with pytest.raises(UserError, match=r"model\.situ"):
        export(k3_folder(situ=None), tmp_path / "out")


def test_the_modelfile_holds_the_chat_format_and_its_stops(published):
    assert gguf.modelfile(load_renderer(published())).splitlines() == [
        "FROM ./model.gguf",
        'TEMPLATE """{{ if .System }}{{ "<|im_start|>system\\n" }}{{ .System }}'
        '{{ "<|im_end|>\\n<|im_start|>user\\n" }}{{ else }}{{ "<|im_start|>user\\n" }}{{ end }}'
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        '{{ else if eq .Role "assistant" }}{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}'
        '{{ .Content }}{{ "<|im_end|>\\n<|im_start|>user\\n" }}{{ end }}{{ end }}'
        '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}"""',
        'PARAMETER stop "<|im_end|>"',
        'PARAMETER stop "<|endoftext|>"',
        "PARAMETER repeat_penalty 1",
    ]


@pytest.mark.real
def test_a_k3_with_llama_cpps_epsilon_is_the_same_model_there(k3_folder, tmp_path):
    proof = export(k3_folder(norm_eps=1e-6), tmp_path / "out")
    assert proof.same_replies == proof.same_ids == proof.conversations
    assert proof.unexplained_kl < 1e-8 and proof.kl < 1e-5
    assert set(types(tmp_path / "out").values()) == {"F32"}
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"Modelfile", "README.md", gguf.FILE}


@pytest.mark.real
@pytest.mark.parametrize("type", [None, "f16", "q8_0"])
def test_all_that_sets_a_packed_k3_apart_is_explained(k3_folder, tmp_path, type):
    proof = export(k3_folder(rounded=True, sighted=True), tmp_path / "out", type)
    assert [own.name for own in proof.known] == ["activations", "epsilon", "rounding"]
    assert proof.unexplained_kl < 1e-8 and all(own.kl > proof.unexplained_kl for own in proof.known)
    found = types(tmp_path / "out")
    assert {found[name] for name in found if "_exps" in name} == {"MXFP4"}
    assert found["output.weight"] == (type or "f32").upper()


@pytest.mark.real
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_a_published_models_mxfp4_is_repacked_without_loss(published, tmp_path, kind):
    checkpoint.save(checkpoint.load(published(kind)), tmp_path / "packed", packed=True)
    load_renderer(published(kind)).save(tmp_path / "packed")
    proof = export(tmp_path / "packed", tmp_path / "out")
    assert proof.unexplained_kl < 1e-8 and proof.same_ids == proof.conversations
    assert list(types(tmp_path / "out").values()).count("MXFP4") == 6


@pytest.mark.real
def test_a_wrong_conversion_fails(published, tmp_path, monkeypatch):
    gguf._library()
    llama = importlib.import_module("conversion.llama").LlamaModel
    monkeypatch.setattr(llama, "undo_permute", False)
    with pytest.raises(UserError, match="unexplained"):
        export(published(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.real
def test_weights_that_are_off_mxfp4s_grid_are_not_passed_off_as_exact(published, tmp_path):
    (tmp_path / "scratch").mkdir()
    converter = gguf.Converter(published(), tmp_path / "scratch", None)
    converter.mxfp4 = "ffn_up"
    for name in ("packed", "exact"):
        converter.write(tmp_path / name, "f32", name, packed=name == "packed")
    with pytest.raises(UserError, match=r"as MXFP4, blk\.0\.ffn_up"):
        gguf.check_tensors(tmp_path / "packed", tmp_path / "exact")


@pytest.mark.real
def test_without_llama_cpp_the_card_says_that_nothing_was_checked(published, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert export(published(), tmp_path / "out") is None
    assert "Not checked: llama-cpp-python is not" in (tmp_path / "out/README.md").read_text()


@pytest.mark.real
def test_smollm2_keeps_its_precision_and_its_replies(tmp_path):
    proof = export(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "out")
    print(proof.markdown())
    assert set(types(tmp_path / "out").values()) == {"BF16", "F32"}
    assert proof.same_ids == proof.conversations and proof.unexplained_kl < 1e-7 and proof.kl < 1e-3


@pytest.mark.real
@pytest.mark.parametrize("level", [0, 2])
def test_a_library_that_was_not_optimised_is_told_from_one_that_was(tmp_path, level):
    from k3.infer.llama import is_optimised

    source = "#include <vector>\nint count(std::vector<int>& tokens) { return tokens.size(); }"
    command = ["g++", f"-O{level}", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "lib.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert is_optimised(ctypes.CDLL(tmp_path / "lib.so")) == bool(level)


@pytest.mark.real
def test_the_race_runs_and_llama_cpp_decodes_streams_together_as_it_does_alone(
    k3_folder, tmp_path, monkeypatch
):
    from k3.cli.benchmarks import llama
    from k3.infer.llama import LlamaCpp

    monkeypatch.setattr(llama, "STREAMS", 3)
    monkeypatch.setattr(llama, "REPLY", 4)
    monkeypatch.setattr(llama, "SECONDS", 0)
    folder = k3_folder(norm_eps=1e-6)
    ratios = list(llama.race(folder, Compute(), tmp_path))
    assert [ratio.target for ratio in ratios] == [1.5, 1] and "Q4_0" in ratios[0].detail

    model, prompts = checkpoint.load(folder), [[1, 2, 3], [4, 5, 6, 7, 8]]
    with LlamaCpp(tmp_path / "f32.gguf", 256, sequences=2, exact=True) as runtime:
        replies = runtime.greedy(prompts, [6, 3])
    assert list(map(len, replies)) == [6, 3]
    for prompt, reply in zip(prompts, replies, strict=True):
        likeliest = model.logits(torch.tensor([prompt + reply[:-1]]))[0].argmax(1)
        assert likeliest[len(prompt) - 1 :].tolist() == reply
