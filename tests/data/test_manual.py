"""The page on pretraining, as a reader would follow it."""

import re
import shlex
from pathlib import Path

from k3.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs" / "pretrain.md").read_text("utf-8")


def test_its_commands_make_a_model_of_a_folder(save, prose, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("K3_HOME", str(tmp_path / "home"))
    for number in range(40):
        save(f"my-corpus/{number}.txt", prose.page()[:1000])
    [recipe] = re.findall(r"(?s)```yaml\n(.*?)```", PAGE)
    recipe = recipe.replace("batch_tokens: 2048", "batch_tokens: 512\n  validation_tokens: 512")
    save("my-text.yaml", re.sub(r"steps: \d+", "steps: 1", recipe))
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE)).splitlines():
        main(shlex.split(line, comments=True)[1:])
    assert "40 records, read as text" in capsys.readouterr().out
    assert list((tmp_path / "my-model").glob("*.safetensors"))
