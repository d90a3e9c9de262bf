import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from k3.cli.main import main
from k3.cli.models import print_reply
from k3.config import load_recipe
from k3.model import K3
from k3.records.message import Message, ToolCall

WITHOUT_TORCH = """
import importlib, pkgutil, sys
import k3.cli.main, k3.workflows
assert "mlflow" not in sys.modules and "flytekit" not in sys.modules
for module in pkgutil.iter_modules(k3.workflows.__path__):
    name = module.name.replace("launch_plans", "lifecycle")
    getattr(importlib.import_module(f"k3.workflows.{module.name}"), name).compile()
assert "k3.workflows.deploy" in sys.modules and "torch" not in sys.modules
from mlflow.telemetry.utils import is_telemetry_disabled
assert is_telemetry_disabled()
"""


def test_help_and_workflows_need_no_torch_and_telemetry_is_off_outside_pytest(tmp_path):
    environment = {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], env=environment, cwd=tmp_path, check=True)


def test_plan_prints_only_json_and_writes_nothing(capsys, home):
    main(["plan", "smoke", "--set", "model.layers=5", "--json"])
    plan = json.loads(capsys.readouterr().out)
    weights = K3(load_recipe("smoke", ["model.layers=5"]).model).state_dict().items()
    text = [w for name, w in weights if not name.startswith(("mtp", "vision", "mm_projector"))]
    assert plan["parameters"]["total"] == sum(weight.numel() for weight in text)
    assert plan["parameters"]["active"] < plan["parameters"]["total"]
    assert [stage["cached"] for stage in plan["stages"]] == [False] * 23
    assert not any(home.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nanno", "did you mean `nano`?"),
        ("run smoke --site gpus", "did you mean `gpu`?"),
        ('run smoke --until data --site {"compute":{"device":"cuda:99"}}', "PyTorch sees"),
        ('show --site {"store":"nonesuch://bucket"}', "nonesuch://bucket cannot be opened"),
        ("plan smoke --set sft.steps=true --json", "should be a whole number"),
        ("show --json", "there is no run"),
        ("ui", "there is no run"),
        ("chat release", "`release` is no folder"),
        ("chat . --temperature -1", "--temperature"),
        ("export . out", "holds no model"),
        ("lineage .", "has no lineage"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_a_reply_cannot_steer_the_terminal(capsys):
    call = ToolCall("f\x07", {"a": "\x9b"})
    print_reply(Message("assistant", "[/bold]:smile: \x1b[2J\r", "[red]x", (call,)))
    assert capsys.readouterr().out.splitlines() == [
        "(thinking) [red]x",
        r"[/bold]:smile: \x1b[2J\r",
        r'(calls) f\x07 {"a": "\x9b"}',
    ]


def test_a_terminal_that_knows_only_ascii_gets_escapes(tmp_path):
    path = tmp_path / "chats.csv"
    path.write_text("prompt,completion\nOù?,Là\n", encoding="utf-8")

    def preview(*options):
        command = [Path(sys.executable).with_name("k3"), "data", "preview", path, *options]
        return subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert json.loads(preview("--json"))[0]["messages"][0]["content"] == "Où?"
    assert rb"O\xf9?" in preview()
