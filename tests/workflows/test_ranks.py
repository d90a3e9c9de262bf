"""Real runs on several ranks: started by `k3 run`, and by Flyte's PyTorch plugin."""

import json
import shutil
import subprocess

import pytest
import torch
from flyteidl.core.literals_pb2 import Literal, LiteralMap

import k3
from k3.cli.benchmarks import plan
from k3.config import load_recipe, load_site
from k3.config.compute import Compute
from k3.pipeline.checks import begin
from k3.pipeline.models import find_run
from k3.pipeline.planning import plan_lifecycle
from k3.pipeline.run import Run
from k3.pipeline.runner import run_stage
from k3.records.store import Store


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """A home whose store has all that pretraining needs."""
    home = tmp_path_factory.mktemp("tokens")
    plan.prepare(home)
    return home


def latest(home):
    return find_run(Store(str(home / "store"))).outcomes[plan.STAGE]


@pytest.fixture(scope="module")
def alone(tokens):
    shutil.rmtree(tokens / "store" / plan.STAGE, ignore_errors=True)
    plan.run(tokens, plan.BRIEF, "local", plan.STAGE)
    return k3.load(latest(tokens).path)


def assert_same_model(path, expected):
    model = k3.load(path)
    assert model.config == expected.config == load_recipe("smoke", plan.BRIEF).model
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["tokens, recomputed", "weights, experts and pipeline"])
def test_a_run_takes_the_memory_that_was_planned(tokens, case):
    ratio = plan.compare(case, tokens, Compute())
    assert ratio.met, ratio


def test_changing_only_the_site_gives_the_same_model(tokens, alone):
    shutil.rmtree(tokens / "store" / plan.STAGE, ignore_errors=True)
    plan.run(
        tokens,
        plan.BRIEF,
        json.dumps({"compute": {"parallel": {"expert": 2, "pipeline": 2}}}),
        plan.STAGE,
    )
    assert len(list(tokens.glob(f"store/{plan.STAGE}/*/optimizer-*.safetensors"))) == 4
    assert_same_model(latest(tokens).path, alone)


def test_a_task_of_two_nodes_trains_in_two_pods(
    tokens, alone, tmp_path, package, mlflow_uri, monkeypatch
):
    """PyTorch's rendezvous listens on every interface, so the pods get a network of their own."""
    private = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-uts"]
    private += ["--hostname", "localhost", "--die-with-parent"]
    if subprocess.run(["env", *private, "true"]).returncode:
        pytest.skip("bubblewrap cannot make a private network here")
    store = shutil.copytree(tokens / "store", tmp_path / "store")
    shutil.rmtree(store / plan.STAGE)
    site = json.dumps(
        {
            "store": str(store),
            "mlflow": mlflow_uri,
            "compute": {"threads": 1, "parallel": {"expert": 2, "nodes": 2, "restarts": 0}},
            "flyte": dict.fromkeys(("data", "training", "sampling"), {"image": "k3:test"}),  # noqa: RUF024
        }
    )
    recipe = load_recipe("smoke", plan.BRIEF)
    monkeypatch.setattr("k3.pipeline.checks.ON_CLUSTER", True)
    monkeypatch.setenv("K3_SITE", site)
    run = begin(plan_lifecycle(recipe, load_site(site), plan.STAGE), "")
    for name in ("data", "tokenizer", "pack"):
        run = run_stage(run, name)

    backend = package(site)
    parent, stage = (
        Literal(scalar={"primitive": {"string_value": text}})
        for text in (run.model_dump_json(), plan.STAGE)
    )
    literals = {"parents": Literal(collection={"literals": [parent]}), "stage": stage}
    (tmp_path / "inputs.pb").write_bytes(LiteralMap(literals=literals).SerializeToString())
    backend.run_pytorch_job(backend.tasks["k3.tasks.stages.training"], tmp_path, private)

    assert not list(tmp_path.glob("output/error*")), next(
        tmp_path.glob("output/error*")
    ).read_bytes()
    [result] = LiteralMap.FromString(
        (tmp_path / "output/outputs.pb").read_bytes()
    ).literals.values()
    outcome = Run.model_validate_json(result.scalar.primitive.string_value).outcomes[plan.STAGE]
    assert not outcome.cached
    assert len(list(store.glob(f"{outcome.address}/model-*-of-000002.safetensors"))) == 2
    assert_same_model(outcome.path, alone)
