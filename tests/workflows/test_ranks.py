"""Real runs on several ranks: started by `k3 run`, and by Flyte's PyTorch plugin."""

import json
import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from flyteidl.core.errors_pb2 import ContainerError
from flyteidl.core.literals_pb2 import LiteralMap

import k3
from k3.cli.benchmarks import plan
from k3.config import load_recipe, load_site
from k3.config.compute import Compute
from k3.pipeline.checks import begin
from k3.pipeline.models import find_run
from k3.pipeline.planning import plan_lifecycle
from k3.pipeline.run import Run
from k3.pipeline.runner import run_stage
from k3.records.storage import Storage
from k3.records.store import Store, key_of, lease

TRAINING = "k3.tasks.stages.training"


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


@pytest.fixture(scope="module")
def two_pods(package, mlflow_uri, tmp_path_factory):
    """PyTorch's rendezvous listens on every interface, so the pods get a network of their own."""
    private = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-uts", "--unshare-pid"]
    private += ["--proc", "/proc", "--hostname", "localhost", "--die-with-parent"]
    if subprocess.run(["env", *private, "true"]).returncode:
        pytest.skip("bubblewrap cannot make a private network here")
    store = tmp_path_factory.mktemp("store")
    site = json.dumps(
        {
            "store": str(store),
            "mlflow": mlflow_uri,
            "compute": {"threads": 1, "parallel": {"expert": 2, "nodes": 2, "restarts": 1}},
            "flyte": dict.fromkeys(("data", "training", "sampling"), {"image": "k3:test"}),  # noqa: RUF024
        }
    )
    return SimpleNamespace(
        run=partial(package(site).run_pytorch_job, network=private), site=site, store=store
    )


def test_a_task_of_two_nodes_trains_in_two_pods(tokens, alone, tmp_path, two_pods, monkeypatch):
    site = two_pods.site
    store = shutil.copytree(tokens / "store", two_pods.store, dirs_exist_ok=True)
    shutil.rmtree(store / plan.STAGE)
    recipe = load_recipe("smoke", plan.BRIEF)
    monkeypatch.setattr("k3.pipeline.checks.ON_CLUSTER", True)
    monkeypatch.setenv("K3_SITE", site)
    run = begin(plan_lifecycle(recipe, load_site(site), plan.STAGE), "")
    for name in ("data", "tokenizer", "pack"):
        run = run_stage(run, name)

    inputs = {"parents": [run.model_dump_json()], "stage": plan.STAGE}
    outputs = two_pods.run(TRAINING, inputs, tmp_path)
    assert isinstance(outputs, LiteralMap), outputs
    [result] = outputs.literals.values()
    outcome = Run.model_validate_json(result.scalar.primitive.string_value).outcomes[plan.STAGE]
    assert not outcome.cached
    assert len(list(store.glob(f"{outcome.address}/model-*-of-000004.safetensors"))) == 4
    assert_same_model(outcome.path, alone)


def first_stage(site, source):
    """A task's inputs, from a run that was planned with the code that has this digest."""
    planned = plan_lifecycle(load_recipe("smoke", plan.BRIEF), load_site(site), "data")
    identity = planned.wanted["data"].model_copy(update={"source": source})
    run = Run(
        id=source, plan=planned.model_copy(update={"wanted": {"data": identity}}), site_name=""
    )
    return {"parents": [run.model_dump_json()], "stage": "data"}, key_of(identity, {})


@pytest.mark.real
def test_a_job_that_loses_its_first_pod_may_be_tried_again(two_pods, tmp_path):
    inputs, key = first_stage(two_pods.site, "preempted")
    preempt = "until grep -q 'waiting for another run' log; do sleep 0.2; done; kill -9 -$first"
    with lease(Storage(str(two_pods.store)), key, pytest.fail):
        error = two_pods.run(TRAINING, inputs, tmp_path, meanwhile=preempt)
    assert error.kind == ContainerError.RECOVERABLE, error
    assert "a pod or a rank was lost" in error.message


@pytest.mark.real
def test_every_pod_reports_the_mistake_of_the_first_rank_which_meets_it_once(two_pods, tmp_path):
    error = two_pods.run(TRAINING, first_stage(two_pods.site, "other")[0], tmp_path)
    assert error.kind == ContainerError.NON_RECOVERABLE, error
    reports = (tmp_path / "log").read_text().split("Begin User Error")[1:]
    assert len(reports) == 2
    for message in (error.message, *(report.partition("End Error")[0] for report in reports)):
        assert "image holds other code" in message
    assert len(list(tmp_path.glob("output/raw/k3-errors/*"))) == 1


@pytest.mark.real
def test_the_doctor_tries_collectives_between_pods(two_pods, tmp_path):
    inputs = {"found": [], "site": "", "sets": []}
    outputs = two_pods.run("k3.tasks.doctor.training", inputs, tmp_path)
    assert isinstance(outputs, LiteralMap), outputs
    found = [
        json.loads(f.scalar.primitive.string_value)
        for f in outputs.literals["o0"].collection.literals
    ]
    assert [finding for finding in found if not finding["ok"]] == []
    assert any("between 2 ranks" in finding["detail"] for finding in found)
