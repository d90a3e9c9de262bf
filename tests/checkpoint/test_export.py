"""`k3 export`, checked in the libraries that its folders are for."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import k3
from k3 import checkpoint
from k3.chat import ChatFormat, load_renderer, train_tokenizer
from k3.cli.main import main
from k3.config import load_site
from k3.config.model import LoRAConfig
from k3.config.supervised import ConversationFiles
from k3.data.chats import Chats
from k3.data.clean.dedup import EvaluationSets
from k3.errors import UserError
from k3.lineage.tracker import connect
from k3.model import Quantization
from k3.model.lora import add_lora
from k3.pipeline.export import FORMATS, ExportOptions, export_model
from k3.pipeline.proof import Data
from k3.records.message import Message
from tests.manual import follow
from tests.published import TEXT, VOCABULARY

HELLO = [{"role": "user", "content": "Hello there"}]
TOKENS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


def export(model, folder, *flags):
    main(["export", str(model), str(folder), *flags])
    return folder


def adapted(source, folder, *, rounded=False):
    model = checkpoint.load(source)
    add_lora(model, LoRAConfig(rank=3, alpha=5), 0)
    for weight in model.changing_state().values():
        weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    model.quantize(Quantization(weights=rounded))
    checkpoint.save(model, folder, packed=rounded)
    load_renderer(source).save(folder)
    return model


def with_peft(base, adapters):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapters)


WITHOUT_K3 = """
import json, sys
sys.modules["k3"] = None
from transformers import pipeline

for folder in sys.argv[2:]:
    chat, messages = pipeline("text-generation", folder), json.loads(sys.argv[1])
    [result] = chat(messages, max_new_tokens=12, do_sample=False, return_tensors=True)
    print(json.dumps(result["generated_token_ids"]))
"""


def test_packed_models_give_their_greedy_replies_without_k3(published, tmp_path):
    from k3.config.compute import Compute
    from k3.infer.builtin import BuiltinEngine
    from k3.infer.engine import Request, Sampling

    folders, wanted = [], []
    for source in (published("granitemoe"), published("gpt2", template=None)):
        model = adapted(source, packed := tmp_path / source.name, rounded=True)
        chat = load_renderer(packed)
        prompt = chat.render([Message("user", HELLO[0]["content"])]).tokens
        engine = BuiltinEngine(model, Compute())
        [reply] = engine.generate([Request(prompt, 12)], Sampling(chat.stop_ids, temperature=0))
        wanted.append(prompt + reply.tokens)
        folders.append(export(packed, tmp_path / f"{source.name}-export"))
        assert "from transformers import" in (folders[-1] / "README.md").read_text()
    command = [sys.executable, "-c", WITHOUT_K3, json.dumps(HELLO), *folders]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert [json.loads(line) for line in printed.splitlines()] == wanted


def test_a_k3_that_was_stored_without_a_template_chats_in_transformers(build, tmp_path):
    chat = ChatFormat(train_tokenizer([TEXT], 530), "short")
    checkpoint.save(build(vocab_size=chat.tokenizer.vocab_size), stored := tmp_path / "stored")
    chat.save(stored)
    (stored / "chat_template.jinja").unlink()
    out = export(stored, tmp_path / "out")

    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(HELLO, add_generation_prompt=True)
    assert ids["input_ids"] == chat.render([Message("user", HELLO[0]["content"])]).tokens
    answering = pipeline("text-generation", str(out))
    assert answering.model.generation_config.eos_token_id == list(chat.stop_ids)
    [result] = answering(HELLO, max_new_tokens=5, do_sample=False, return_tensors=True)
    tokens, model = list(ids["input_ids"]), k3.load(stored)
    for _ in range(5):
        tokens.append(int(model.logits(torch.tensor([tokens]))[0, -1].argmax()))
    assert result["generated_token_ids"] == tokens
    assert "A Kimi K3 model" in (out / "README.md").read_text()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_peft_computes_what_the_adapted_model_did(published, tmp_path, kind):
    model = adapted(published(kind), tmp_path / "trained")
    out = export(tmp_path / "trained", tmp_path / "out", "--format", "peft")
    with torch.no_grad():
        theirs, ours = with_peft(published(kind), out), model.logits(TOKENS)
        torch.testing.assert_close(theirs(TOKENS).logits, ours, atol=1e-4, rtol=1e-4)
        with theirs.disable_adapter():
            assert (theirs(TOKENS).logits - ours).abs().max() > 0.1


def test_a_release_exports_its_card_and_the_adapters_of_all_its_stages(published, tmp_path):
    base = shutil.copytree(published(), tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nTheirs.\n")
    rows = [{"prompt": f"Hello {n}", "chosen": "Thank you", "rejected": "No"} for n in range(40)]
    (pairs := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    quick = {"steps": 2, "optimizer": {"lr": 0.02}}
    recipe = {
        "name": "polite",
        "base": str(base),
        "sft": quick | {"files": [{"path": str(pairs)}], "lora": {"rank": 2, "alpha": 8}},
        "dpo": quick | {"pairs": str(pairs), "lora": {"rank": 3, "alpha": 3, "targets": ["mlp"]}},
        "evaluate": None,
    }
    released = k3.load(k3.run(recipe).stages["release"].path)

    out = export("release", tmp_path / "peft", "--format", "peft")
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 5
    with torch.no_grad():
        ours, theirs = released.logits(TOKENS), with_peft(base, out)(TOKENS).logits
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)
    for stage in ("release", "sft"):
        card = (export(stage, tmp_path / stage) / "README.md").read_text()
        assert "license: apache-2.0" in card and "supervised fine-tuning" in card
        assert ("# polite" in card) == (stage == "release")
    same = (export("base", tmp_path / "same") / "README.md").read_text()
    assert same.partition("\n## Proof")[0] == (base / "README.md").read_text()

    runs = connect(load_site().mlflow_uri).search_runs(["1"], "run_name = 'export-release-peft'")
    assert runs[0].data.metrics["same_replies"] == runs[0].data.metrics["conversations"] >= 4
    assert runs[0].data.metrics["kl"] < 1e-8


def test_what_has_no_adapters_for_peft_is_refused(build, published, tmp_path, capsys):
    checkpoint.save(build(), tmp_path / "k3")
    adapted(published(), tmp_path / "rounded", rounded=True)
    causes = {
        tmp_path / "k3": "K3's layers",
        tmp_path / "rounded": "MXFP4",
        published(): "not LoRA",
    }
    for model, cause in causes.items():
        with pytest.raises(SystemExit, match="2"):
            export(model, tmp_path / "out", "--format", "peft")
        assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_failed_export_empties_only_a_folder_that_was_empty(published, tmp_path, monkeypatch):
    def failing(export):
        (export.destination / "half").touch()
        raise UserError("the disk is full")

    monkeypatch.setitem(FORMATS, "hf", failing)
    for names in ([], ["notes.txt"]):
        for name in names:
            (tmp_path / name).touch()
        with pytest.raises(SystemExit, match="2"):
            export(published(), tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == names


def _other_weights(folder, edit):
    edit(folder / "model.safetensors", lambda state: state["model.norm.weight"].mul_(1.05))


def _other_template(folder, edit):
    (path := folder / "chat_template.jinja").write_text(path.read_text() + " ")


def _no_stop(folder, edit):
    edit(folder / "generation_config.json", lambda settings: settings.update(eos_token_id=0))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_other_weights, "is unexplained"),
        (_other_template, "from a prompt's token"),
        (_no_stop, "would not end a reply at <|im_end|>"),
    ],
)
def test_an_export_that_is_not_the_model_fails(
    published, tmp_path, monkeypatch, edit, capsys, damage, cause
):
    def damaging(export):
        (export.destination / "README.md").touch()
        damage(export.destination, edit)

    monkeypatch.setattr("k3.pipeline.export._write_card", damaging)
    with pytest.raises(SystemExit, match="2"):
        export(published(), tmp_path / "out")
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
    card = export(published(), tmp_path / "out", "--no-proof") / "README.md"
    assert "Not checked: --no-proof" in card.read_text()


def test_activations_that_are_not_rounded_are_a_stated_difference(published, tmp_path):
    model = checkpoint.load(published())
    model.quantize(Quantization(weights=True, activations=True))
    checkpoint.save(model, tmp_path / "qat")
    load_renderer(published()).save(tmp_path / "qat")
    proof = export_model(load_site(), tmp_path / "qat", tmp_path / "out", ExportOptions())
    assert proof.kl == pytest.approx(proof.metrics["activations_kl"], rel=0.01)
    assert proof.kl > 1e-5 > 1000 * proof.unexplained_kl
    assert "not rounding activations" in (tmp_path / "out/README.md").read_text()


def test_the_proof_holds_out_what_sft_held_out(published, tmp_path):
    rows = [{"prompt": f"Hello {n}", "completion": "Thank you"} for n in range(60)]
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    config, chat = ConversationFiles(path=str(path), held_out=0.2), load_renderer(published())
    theirs = Chats(config, chat, EvaluationSets(()), tmp_path / "sft", vision=False).held_out(60)
    ours = [chat.render(own.messages, prompt=False).tokens for own in Data.of_file(config).held_out]
    assert len(ours) > 3 and ours == [list(own.tokens) for own in theirs]


def test_the_manuals_page_runs_as_it_is_written(
    published, mlflow_uri, tmp_path, monkeypatch, capsys
):
    """On a tiny base, with less text to calibrate on, and without GGUF's download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("K3_SITE", json.dumps({"mlflow": mlflow_uri}))
    monkeypatch.setattr("k3.pipeline.proof.CALIBRATION_TOKENS", 256)
    answer = {"role": "assistant", "content": "Thank you"}
    chats = ({"messages": [{"role": "user", "content": f"Hello {n}"}, answer]} for n in range(40))
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    small = "{steps: 1, episodes: 8, validation_episodes: 4, replay: {passages: 8, context: 32}}"
    smaller = {r"base: \S+": f"base: {published()}", "quantize: true": f"quantize: {small}"}
    follow("ship.md", smaller | {r"(?m)^k3 export .* --format gguf.*\n": ""})
    printed = capsys.readouterr().out
    assert printed.endswith("\n" + k3.load("release").generate("Hello", max_tokens=32) + "\n")
    assert "KL of plain rounding" in Path("awq/README.md").read_text()
