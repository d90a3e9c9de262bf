"""`smoke` runs once, through pyflyte. Every test then works in a copy of its store."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from PIL import Image

import k3
from k3.cli.main import main
from k3.config import load_recipe
from k3.lineage.tracker import connect
from k3.pipeline.graph import stages
from k3.records.store import Store
from k3.workflows.deploy import deploy
from k3.workflows.distill import distill
from k3.workflows.post_train import post_train
from k3.workflows.specialize import specialize

BIN = Path(sys.executable).parent
GRAPH = stages(load_recipe("smoke"))
SHIPPING = {"quantize", "draft", "evaluate", "release"}


@dataclass(frozen=True)
class Smoke:
    home: Path
    output: str


@pytest.fixture(scope="session")
def smoke(tmp_path_factory, checkout):
    home = tmp_path_factory.mktemp("smoke")
    return Smoke(home, pyflyte(checkout, home, "lifecycle", "--recipe", "smoke").stdout)


@pytest.fixture
def home(smoke, tmp_path, monkeypatch):
    monkeypatch.setenv("K3_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("K3_SITE", raising=False)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(smoke.home, tmp_path / "home")


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return cli


def pyflyte(checkout, home, workflow, *arguments, status=0):
    command = [BIN / "pyflyte", "run", f"workflows/{workflow}.py", workflow, *arguments]
    environment = os.environ | {"K3_HOME": str(home), "K3_SITE": "local"}
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def shown(cli):
    return {stage["name"]: stage for stage in cli("show", "--json")["stages"]}


def worked(cli):
    return {name for name, stage in shown(cli).items() if not stage["cached"]}


def test_every_stage_runs_and_the_verdict_says_what_to_try(smoke, cli):
    assert list(shown(cli)) == list(GRAPH)
    assert worked(cli) == set(GRAPH)
    table = cli("show")
    for name, stage in shown(cli).items():
        assert set(stage["parents"]) == set(GRAPH[name].parents.values())
        assert f"{name}/{stage['key']}" in table
    assert "95% interval" in smoke.output and len(smoke.output.splitlines()) < 30
    assert "k3 chat release" in smoke.output


def test_a_mistake_under_pyflyte_is_one_message(checkout, home):
    result = pyflyte(checkout, home, "lifecycle", "--recipe", "smok", status=2)
    assert result.stderr.count("\n") == 1 and "did you mean `smoke`?" in result.stderr
    assert "Traceback" not in result.stdout


def test_a_second_run_does_no_work_but_is_logged(cli, home):
    assert all(stage["cached"] for stage in cli("plan", "smoke", "--json")["stages"])
    first = shown(cli)
    cli("run", "smoke")
    assert worked(cli) == set()
    client = connect(f"sqlite:///{home}/mlflow.db")
    for name, stage in shown(cli).items():
        assert stage["key"] == first[name]["key"]
        assert client.get_run(stage["mlflow_run_id"]).data.tags["k3.cached"] == "True"
    assert len(client.search_model_versions("name = 'smoke'")) == 1


def test_changing_one_rl_setting_reruns_only_what_depends_on_it(cli):
    # With so many problems some group has a signal, and the weights differ.
    cli("run", "smoke", "--set", "rl.general.low={lr: 1e-3, problems: 12}", "--until", "quantize")
    assert worked(cli) == {"rl-general-low", "distill", "quantize"}


@pytest.mark.parametrize("stage", ["pretrain-2", "distill"])
def test_a_run_that_is_killed_in_mid_stage_resumes_to_the_same_weights(cli, home, stage):
    store, unbroken = Store(str(home / "store")), shown(cli)[stage]
    files = store.get(unbroken["address"]).files
    store.volume.remove(unbroken["address"])
    arguments = ["run", "smoke", "--until", stage]
    arguments += ["--site", '{"compute": {"checkpoint_seconds": 1e-6}}']

    saved = store.volume.local(f"work/{unbroken['key']}/latest.json")
    with subprocess.Popen([BIN / "k3", *arguments]) as victim:
        while victim.poll() is None and not saved.exists():
            time.sleep(0.005)
        victim.kill()
    assert saved.exists() and store.find(unbroken["address"]) is None
    killed = cli("show", "--json")["mlflow_run_id"]

    cli(*arguments)
    assert worked(cli) == {stage}
    assert store.get(unbroken["address"]).files == files
    client = connect(f"sqlite:///{home}/mlflow.db")
    curve = client.get_metric_history(shown(cli)[stage]["mlflow_run_id"], "loss")
    assert min(point.step for point in curve) > 1
    assert client.get_run(killed).info.status == "KILLED"


def test_mlflow_holds_the_run_its_stages_their_curves_and_the_release(cli, home):
    client, outcomes = connect(f"sqlite:///{home}/mlflow.db"), shown(cli)
    recipe, parent = load_recipe("smoke"), client.get_run(cli("show", "--json")["mlflow_run_id"])
    assert parent.info.status == "FINISHED"
    assert parent.data.params["sft.steps"] == str(recipe.sft.steps)
    for name, stage in outcomes.items():
        run = client.get_run(stage["mlflow_run_id"])
        assert (run.info.run_name, run.info.status) == (name, "FINISHED")
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        for role, other in GRAPH[name].parents.items():
            assert run.data.tags[f"k3.parent.{role}"] == outcomes[other]["mlflow_run_id"]
    sft = outcomes["sft"]["mlflow_run_id"]
    assert client.get_run(sft).data.params["config.steps"] == str(recipe.sft.steps)
    assert client.get_run(sft).data.tags["k3.kernels"] in ("c++", "torch")
    assert len({point.step for point in client.get_metric_history(sft, "loss")}) == recipe.sft.steps
    [version] = client.search_model_versions("name = 'smoke'")
    assert version.tags["k3.path"] == outcomes["release"]["path"]


def test_lineage_goes_back_to_the_data(cli):
    names = [stage["name"] for stage in cli("lineage", "release", "--json")["stages"]]
    assert (names[0], names[-1], set(names)) == ("data", "release", set(GRAPH))
    assert "pretrain-4" in cli("lineage", "sft") and "distill" not in cli("lineage", "sft")


def test_chat_gives_the_same_greedy_reply_with_and_without_the_draft(cli):
    question = ("chat", "release", "--prompt", "Compute (3+4)*2-5", "--max-tokens", 48)
    reply = cli(*question)
    assert reply.strip() and reply == cli(*question, "--no-draft")


def test_chat_takes_pictures_and_several_turns(cli, monkeypatch, tmp_path):
    Image.new("RGB", (28, 28)).save(tmp_path / "black.png")
    (tmp_path / "typed").write_text("Which digit is this?\n\nCompute (3+4)*2-5\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert cli("chat", "sft", "--image", "black.png").count("(thinking)") == 2


def test_an_export_gives_the_same_logits_and_is_evaluated_with_a_recipe(cli, tmp_path):
    cli("export", "release", "exported")
    tokens = torch.arange(32)[None]
    release = k3.load(shown(cli)["release"]["path"])
    assert torch.equal(k3.load(tmp_path / "exported").logits(tokens), release.logits(tokens))

    few = ("--set", "evaluate.problems=2", "--only", "environments", "--json")
    findings = cli("eval", "release", *few)
    assert 0 < max(f["n"] for f in findings["findings"]) < load_recipe("smoke").evaluate.problems
    assert cli("eval", "exported", "--recipe", "smoke", *few) == findings
    with pytest.raises(SystemExit, match="2"):
        cli("eval", "exported")


def test_entry_points_find_the_lifecycle_s_own_artifacts(cli):
    post_train(model="pretrain-4", recipe="smoke")
    assert (worked(cli), list(shown(cli))) == (set(), list(GRAPH))
    distill(model="sft", recipe="smoke")
    assert (worked(cli), list(shown(cli))[-1]) == (set(), "distill")
    specialize(model="sft", domain="agent", recipe="smoke", sets=["rl.agent.low.steps=1"])
    assert worked(cli) == {"rl-agent-low"}


def test_an_imported_checkpoint_is_deployed(cli, checkout, home, tmp_path):
    cli("export", "distill", "student")
    assert shown(cli)["sft"]["key"] in (tmp_path / "student" / "README.md").read_text()
    # Without a difference, the store would rightly take it for the artifact that it came from.
    (tmp_path / "student" / "NOTICE").write_text("From elsewhere.")
    pyflyte(checkout, home, "import_checkpoint", "--source", tmp_path / "student")
    path = deploy(model="import", recipe="smoke", sets=["draft.steps=1", "evaluate.problems=2"])
    assert worked(cli) == SHIPPING
    assert cli("lineage", path, "--json")["stages"][0]["name"] == "import"
    assert Path(path, "NOTICE").read_text() == "From elsewhere."


def test_qlora_trains_adapters_alone_and_leaves_a_plain_model(cli):
    lora = "{rank: 4, quantize_base: true}"
    sets = [f"sft.lora={lora}", "sft.steps=3", f"rl.lora={lora}", "budgets.problems=2"]
    cli("run", "smoke", *(f"--set={s}" for s in sets), "--until", "rl-general-low")
    base, tuned = (k3.load(shown(cli)[name]["path"]) for name in ("pretrain-4", "rl-general-low"))
    assert torch.equal(base.lm_head.weight, tuned.lm_head.weight)
    change = tuned.layers[0].self_attn.q_proj.weight - base.layers[0].self_attn.q_proj.weight
    assert 0 < torch.linalg.matrix_rank(change, rtol=1e-3) <= 8


def test_a_users_text_and_environment_train_a_text_model_without_mtp_in_bf16(
    cli, checkout, tmp_path, monkeypatch
):
    page = (checkout / "docs" / "rewards.md").read_text()
    example = page.split("```python\n# reverse.py\n")[1]
    (tmp_path / "reverse.py").write_text(example.split("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "corpus").mkdir()
    lines = (json.dumps({"text": f"Note {i} of many. " * 9}) for i in range(60))
    (tmp_path / "corpus" / "notes.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    (tmp_path / "mine.yaml").write_text(
        """
        extends: smoke
        model: {vision: null, mtp: false}
        data: {text: corpus, pictures: null}
        pretrain:
          phases: [&brief {context: 16, steps: 2}, *brief, *brief, *brief]
          batch_tokens: 64
          batch_pictures: 0
          validation_tokens: 64
        tasks:
          general: &own {envs: [{name: "reverse:Reverse"}], max_tokens: 32}
          agent: *own
          coding: *own
        sft: {steps: 2, validation_problems: 2}
        budgets: {problems: 2}
        draft: {steps: 2, episodes: 3, unroll: 2}
        evaluate: {problems: 2, draft_problems: 1}
        """
    )
    cli("run", "mine.yaml", "--site", '{"compute": {"precision": "bf16"}}')
    done = shown(cli)
    assert done["data"]["metrics"]["train_documents"] == 56
    assert k3.load(done["distill"]["path"]).mtp is None
    assert k3.load(done["release"]["path"]).mtp.fuse is not None


def test_the_release_has_a_card_and_loads_in_transformers(cli):
    from transformers import AutoModelForCausalLM

    stages, tokens = shown(cli), torch.arange(16)[None]
    release = stages["release"]["path"]
    card = Path(release, "README.md").read_text()
    assert stages["rl-agent-low"]["key"] in card and "bits per byte" in card
    theirs = AutoModelForCausalLM.from_pretrained(release)(tokens).logits
    assert torch.equal(theirs, k3.load(release).logits(tokens))
