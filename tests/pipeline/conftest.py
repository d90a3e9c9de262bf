import json
import os
import sys

import pytest

from k3.cli.main import main
from k3.pipeline.models import find_run
from k3.records.store import Store

REWARDS = """
def polite(completions, **columns):
    return [sum(map(text.lower().count, "thank")) / max(len(text), 1) for text in completions]
"""
TOPICS = ("order", "parcel", "invoice", "refund", "login", "password")


class Project:
    """A user's folder, with a recipe and the files that it names."""

    def __init__(self, folder, home):
        self.folder, self.store = folder, Store(str(home / "store"))
        self.recipe = folder / "mine.yaml"
        questions = [f"Where is {topic} {number}?" for topic in TOPICS for number in range(10)]
        self.write_rows("prompts.jsonl", ({"prompt": question} for question in questions))
        self.write_rows(
            "chats.jsonl", ({"prompt": own, "completion": "thank you"} for own in questions)
        )
        pair = {"chosen": "thank you", "rejected": "the weather"}
        (folder / "pairs.json").write_text(json.dumps([{"prompt": q} | pair for q in questions]))
        (folder / "my_rewards.py").write_text(REWARDS)

    def write_rows(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write(self, text, base):
        self.recipe.write_text(f"base: {base}\n" + text)

    def run(self, *sets, until="release"):
        main(["run", str(self.recipe), "--until", until, *(f"--set={line}" for line in sets)])
        return find_run(self.store).outcomes


@pytest.fixture
def project(tmp_path, home, mlflow_uri, monkeypatch):
    """The shell is elsewhere, and no module of an earlier test's folder is within reach."""
    monkeypatch.setenv("K3_SITE", json.dumps({"mlflow": mlflow_uri}))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    yield Project(tmp_path / "project", home)
    sys.modules.pop("my_rewards", None)
