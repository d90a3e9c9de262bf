"""format-1.tar.xz is a `K3_HOME` that commit 84f85a1 wrote in /srv/k3, with its recipe.

The only edit is to the place of MLflow's unused default experiment. Never write it again.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import k3
from k3.cli.main import main
from k3.config import load_recipe, load_site
from k3.lineage.tracker import connect
from k3.pipeline.models import find_run
from k3.records.results import RESULTS_FILE, Results
from k3.records.store import Store

# What that commit's `k3.load` gave for the first six logits after the tokens 5, 70, 200, 31, 9.
LOGITS = {
    "pretrain-4": [-1.26525, -1.94685, -0.87008, -1.41554, -1.60592, -1.93822],
    "sft": [-4.44991, 1.65412, -4.07763, -4.0574, -4.26673, -5.08927],
    "release": [-4.47831, 1.6927, -4.08931, -4.11405, -4.31282, -5.15786],
}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Unpacked far from where it was written, so it has also been moved."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("K3_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        main([*map(str, arguments)])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return cli


def test_every_artifact_opens_and_the_models_give_the_same_logits(old):
    store = Store(load_site().store_url)
    outcomes = find_run(store).outcomes
    assert len(outcomes) == 23
    for name, outcome in outcomes.items():
        folder = store.fetch(store.get(outcome.address))
        assert Path(outcome.path) == folder and folder.is_relative_to(old)
        if name in LOGITS:
            logits = k3.load(folder).logits(torch.tensor([[5, 70, 200, 31, 9]]))[0, -1, :6]
            assert logits.tolist() == pytest.approx(LOGITS[name], abs=2e-3)
    raw = Path(outcomes["evaluate"].path, RESULTS_FILE).read_bytes()
    assert len(Results.loads(raw).findings) == len(json.loads(raw)["findings"]) > 30


def test_the_commands_read_the_run(old, cli, tmp_path):
    assert "/srv/k3/home" not in json.dumps(cli("show", "--json"))
    assert "rl-agent-low" in Path(cli("report").strip()).read_text("utf-8")
    assert "pretrain-1" in cli("lineage", "models:/first@champion")
    assert cli("gc", "--keep", 0, "--json")["garbage"] == []
    cli("chat", "release", "--prompt", "Compute 1+2", "--max-tokens", 8)
    cli("export", "release", tmp_path / "exported")
    assert k3.load(tmp_path / "exported").config.width == 16


def test_its_recipe_still_loads(old):
    assert load_recipe(old.parent / "first.yaml", files_must_exist=False).model.moe.chosen == 1


def test_mlflow_finds_its_files_and_models_and_writes_only_in_the_new_place(old, monkeypatch):
    import mlflow

    uri = load_site().mlflow_uri
    client = connect(uri)
    experiment = client.get_experiment_by_name("first").experiment_id
    runs = [*client.search_runs([experiment]), client.create_run(experiment)]
    assert all(Path(run.info.artifact_uri).is_relative_to(old) for run in runs)
    parent = find_run(Store(load_site().store_url)).mlflow_run_id
    assert "report.html" in [file.path for file in client.list_artifacts(parent)]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("K3_HOME", str(old / "elsewhere"))
    model = mlflow.pyfunc.load_model("models:/first@champion")
    assert len(model.predict(["Compute 1+2"], {"max_tokens": 4})) == 1
