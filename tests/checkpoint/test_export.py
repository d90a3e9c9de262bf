"""`k3 export`, checked in the libraries that its folders are for."""

import json
import re
import shlex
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
from k3.config.model import LoRAConfig
from k3.errors import UserError
from k3.model import Quantization
from k3.model.lora import add_lora
from k3.pipeline.export import FORMATS
from k3.records.message import Message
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
    assert (export("base", tmp_path / "same") / "README.md").read_text().endswith("Theirs.\n")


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


def test_the_manuals_page_runs_as_it_is_written(published, checkout, tmp_path, monkeypatch, capsys):
    """But on a tiny base, and with less text to calibrate on."""
    blocks = re.findall(r"(?s)```(\w+)\n(.*?)```", (checkout / "docs/ship.md").read_text())
    monkeypatch.chdir(tmp_path)
    answer = {"role": "assistant", "content": "Thank you"}
    chats = ({"messages": [{"role": "user", "content": f"Hello {n}"}, answer]} for n in range(40))
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    small = "{steps: 1, episodes: 8, validation_episodes: 4, replay: {passages: 8, context: 32}}"
    for language, text in blocks:
        if language == "yaml":
            text = re.sub(r"base: .*", f"base: {published()}", text)
            Path("ship.yaml").write_text(text.replace("quantize: true", f"quantize: {small}"))
        elif language == "sh":
            for line in text.splitlines():
                main(shlex.split(line)[1:])
        else:
            capsys.readouterr()
            exec(text, {})
    assert capsys.readouterr().out == k3.load("release").generate("Hello", max_tokens=32) + "\n"
