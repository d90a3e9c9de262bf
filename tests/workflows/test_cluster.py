"""The packaged project, run as a Flyte backend would run it."""

import json
import time

import fsspec
import pytest
from flyteidl.core.tasks_pb2 import Resources

from k3.config import load_recipe, load_site
from k3.lineage.outbox import REFUSED, WAITING
from k3.lineage.tracker import connect
from k3.pipeline.graph import stages
from k3.pipeline.models import find_run
from k3.records.store import Store

GRAPH = stages(load_recipe("smoke"))


@pytest.fixture(scope="module")
def example(package):
    return package("cluster")


def test_each_task_has_its_site_s_container_retries_time_out_and_secrets(example):
    site = load_site("cluster")
    kinds = {kind: kind for kind in ("training", "on_policy", "sampling")}
    assert {f"k3.tasks.stages.{kind}" for kind in kinds} <= example.tasks.keys()
    for name, task in example.tasks.items():
        kind = kinds.get(name.rpartition(".")[2], "data")
        wants, container = site.flyte.container(kind), task.container
        asks = {Resources.ResourceName.Name(r.name): r.value for r in container.resources.requests}
        assert asks.pop("GPU", "0") == {"data": "0", "sampling": "1"}.get(kind, "8"), name
        assert asks == {
            "CPU": str(wants.cpu),
            "MEMORY": wants.memory,
            "EPHEMERAL_STORAGE": wants.disk,
        }
        assert container.resources.limits == container.resources.requests
        assert container.image == wants.image
        assert task.metadata.retries.retries == site.flyte.retries
        assert task.metadata.timeout.seconds == wants.timeout_hours * 3600
        secrets = [(s.env_var, s.group, s.key) for s in task.security_context.secrets]
        assert secrets == [(s.variable, s.group, s.key) for s in site.flyte.secrets]
        assert load_site({v.key: v.value for v in container.env}["K3_SITE"]) == site
        assert task.type == ("python-task" if kind in ("data", "sampling") else "pytorch")


def test_a_training_task_is_a_pytorch_job_with_a_pod_for_each_node(example):
    job = example.tasks["k3.tasks.stages.training"].custom
    assert job["workerReplicas"]["replicas"] == 4
    elastic = job["elasticConfig"]
    assert [elastic[key] for key in ("minReplicas", "maxReplicas", "nprocPerNode")] == [4, 4, 8]


def test_every_form_has_described_and_typed_inputs_and_their_defaults(example):
    assert {"k3.smoke", "k3.nano", *example.workflows} <= example.launch_plans.keys()
    for plan in example.launch_plans.values():
        described = example.workflows[plan.workflow_id.name].interface.inputs.variables
        for name, parameter in plan.default_inputs.parameters.items():
            assert parameter.var.description == described[name].description
            assert parameter.var.description.endswith("."), name
            assert parameter.required == (not parameter.HasField("default"))
    form = example.launch_plans["k3.nano"].default_inputs.parameters
    assert not any(parameter.required for parameter in form.values())
    assert form["recipe"].default.scalar.primitive.string_value == "nano"
    assert form["sets"].var.type.HasField("collection_type")


@pytest.fixture(scope="module")
def cluster(package, s3, mlflow_server):
    container = {"image": "k3:test"}
    endpoint = dict.fromkeys(("AWS_ENDPOINT_URL", "FLYTE_AWS_ENDPOINT"), s3["AWS_ENDPOINT_URL"])
    site = {
        "extends": "cluster",
        "store": "s3://bucket/cluster/store",
        "mlflow": mlflow_server.url,
        "compute": {
            "device": "cpu",
            "precision": "fp32",
            "threads": 1,
            "engine": {"name": "builtin"},
            "checkpoint_seconds": 2,
            "parallel": {"data": 1, "expert": 1, "nodes": 1, "recompute": False},
        },
        "grace_seconds": 120,
        "flyte": dict.fromkeys(("data", "training", "on_policy", "sampling"), container),
    }
    site["flyte"]["environment"] = endpoint
    backend = package(json.dumps(site))
    vault = {
        ("k3-store", "access-key-id"): s3["AWS_ACCESS_KEY_ID"],
        ("k3-store", "secret-access-key"): s3["AWS_SECRET_ACCESS_KEY"],
        ("k3-mlflow", "token"): "k3-test-token",
    }
    return backend, vault, Store(site["store"])


def test_a_mistake_fails_the_first_task_and_is_not_retried(cluster, s3_url):
    backend, vault, _ = cluster
    backend.attempts.clear()
    with pytest.raises(RuntimeError, match="registered with"):
        backend.launch("k3.smoke", s3_url, vault, site="local")
    assert len(backend.attempts) == 1


def test_smoke_runs_in_containers_that_share_only_s3_and_mlflow(cluster, s3_url, mlflow_server):
    """On the way, the machine that runs SFT is taken away."""
    backend, vault, store = cluster
    backend.attempts.clear()

    def preempt(node, process):
        if node == "sft":
            backend.watch = lambda node, process: None
            while process.poll() is None:
                works = store.volume.names("work")
                if any(store.volume.read(f"work/{key}/latest.json") for key in works):
                    return process.terminate()
                time.sleep(0.2)

    backend.watch = preempt
    release = backend.launch("k3.smoke", s3_url, vault)

    [(node, error)] = [attempt for attempt in backend.attempts if attempt[1]]
    assert node == "sft" and "stopped by SIGTERM" in error
    run = find_run(store)
    assert list(run.outcomes) == list(GRAPH)
    assert release == run.outcomes["release"].path and release.startswith("s3://")
    assert (store.fetch(store.get(run.outcomes["release"].address)) / "config.json").is_file()
    assert [store.volume.names(folder) for folder in ("work", WAITING, REFUSED)] == [[], [], []]
    deck = fsspec.filesystem("s3").cat_file(f"{s3_url}/pretrain/pretrain-1/0/deck.html").decode()
    assert run.outcomes["pretrain-1"].path in deck

    client = connect(mlflow_server.url)
    assert client.get_run(run.mlflow_run_id).info.status == "FINISHED"
    for name, outcome in run.outcomes.items():
        tracked = client.get_run(outcome.mlflow_run_id)
        assert (tracked.info.status, tracked.data.tags["k3.cached"]) == ("FINISHED", "False")
        for role, parent in GRAPH[name].parents.items():
            assert tracked.data.tags[f"k3.parent.{role}"] == run.outcomes[parent].mlflow_run_id
    # Each step once: the retry began where the first attempt stopped. The last point is the result.
    curve = client.get_metric_history(run.outcomes["sft"].mlflow_run_id, "loss")
    steps = load_recipe("smoke").sft.steps
    assert sorted(point.step for point in curve)[:steps] == list(range(1, steps + 1))
    [version] = client.search_model_versions(f"run_id = '{run.outcomes['release'].mlflow_run_id}'")
    assert version.tags["k3.path"] == release
