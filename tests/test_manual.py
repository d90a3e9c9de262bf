"""The manual's pages on a job, each followed on a tiny model."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from k3.cli.benchmarks.data import Prose
from k3.pipeline.run import Journal
from k3.records.store import Store
from tests.manual import DOCS, follow

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF_RL = "rl: {steps: 1, problems: 2, samples: 2, validation_problems: 2}"
BRIEF_EVALUATION = "evaluate: {problems: 4, text_tokens: 128}"


@pytest.fixture(autouse=True)
def reader(tmp_path, mlflow_uri, monkeypatch):
    """An empty folder, whose modules no later test can reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("K3_SITE", json.dumps({"mlflow": mlflow_uri}))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def blocks(page, language):
    parts = (DOCS / page).read_text("utf-8").split(f"```{language}\n")
    return [part.partition("```")[0] for part in parts[1:]]


def write_like(row, name):
    """A page's sample record, as a file of different ones."""
    Path(name).write_text("".join(row.replace("?", f" {n}?") + "\n" for n in range(24)))


def runs(home):
    """The stages of each, oldest first."""
    return [run.outcomes for run in Journal(Store(str(home / "store")).volume)][::-1]


def test_pretrain_on_your_text(capsys):
    Path("my-corpus").mkdir()
    prose = Prose(0)
    for number in range(40):
        Path(f"my-corpus/{number}.txt").write_text(prose.page()[:1000])
    batch = "batch_tokens: 512\n  validation_tokens: 512"
    follow("pretrain.md", {r"steps: \d+": "steps: 1", "batch_tokens: 2048": batch})
    assert "40 records, read as text" in capsys.readouterr().out
    assert list(Path("my-model").glob("*.safetensors"))


def test_post_train_a_published_model(published, checkout, home, capsys):
    shutil.copytree(checkout / "examples/support", ".", dirs_exist_ok=True)
    shown = blocks("post-train.md", "yaml")[0]
    assert yaml.safe_load(shown) == yaml.safe_load(Path("recipe.yaml").read_text())
    chat, pair = blocks("post-train.md", "json")[0].splitlines()
    write_like(chat, "chats.jsonl")
    write_like(pair, "pairs.jsonl")
    rl = {"steps": 1, "problems": 2, "samples": 2, "validation_problems": 2}
    smaller = {
        BASE: f"{published()}\n{BRIEF_EVALUATION}",
        r"rl: \{steps.*": BRIEF_RL,
        r'\{"steps": 10\}': f'{rl}, "evaluate": None',
        r"(tokens\W+)48": r"\g<1>4",
        "k3 eval release": "k3 eval release --limit 4",
    }
    follow("post-train.md", smaller)
    assert [list(run) for run in runs(home)] == [
        ["base", "rl-support", "evaluate", "release"],
        ["base", "sft", "dpo", "evaluate", "release"],
        ["base", "rl-support", "release"],
    ]
    assert runs(home)[-1]["rl-support"].metrics["rewards/brief"] < 0
    assert "rl-support vs base" in capsys.readouterr().out


def test_add_a_reward_or_an_environment(published, home, capsys):
    write_like(blocks("rewards.md", "json")[0].strip(), "questions.jsonl")
    smaller = {
        BASE: f"{published()}\n{BRIEF_EVALUATION}",
        r"rl: \{steps.*": BRIEF_RL,
        "sft: {steps: 20": "sft: {steps: 1, validation_problems: 2",
        "max_tokens: 48": "max_tokens: 4",
        "--model release": "--model release --max-tokens 4",
    }
    follow("rewards.md", smaller)
    support, words = runs(home)
    own = support["rl-support"].metrics
    assert own["reward"] == pytest.approx(own["rewards/on_topic"] + 0.5 * own["rewards/brief"])
    assert own["reward"] and list(words) == ["base", "sft", "rl-words", "evaluate", "release"]
    out = capsys.readouterr().out
    assert "hedge" in out and "Reward: 0" in out
