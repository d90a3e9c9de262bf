"""The packaged project, as a Flyte backend would read it."""

import pytest
import yaml
from flyteidl.admin.matchable_resource_pb2 import TaskResourceAttributes
from flyteidl.core.tasks_pb2 import Resources
from google.protobuf.json_format import ParseDict

from k3.checkpoint.hub import require_data_parallel
from k3.config import load_recipe, load_site
from k3.config.load import split_sets
from k3.config.site import ON_RANKS, in_bytes
from k3.errors import UserError
from k3.pipeline.checks import adaptations, check_site
from k3.pipeline.graph import stages
from k3.pipeline.run import Plan
from k3.records.manifest import Identity


@pytest.fixture(scope="module")
def example(package):
    return package("cluster")


def test_each_task_has_its_site_s_container_retries_time_out_and_secrets(example):
    site = load_site("cluster")
    kinds = {kind: kind for kind in ("data", "training", "on_policy", "sampling")}
    assert {f"k3.tasks.stages.{kind}" for kind in kinds} <= example.tasks.keys()
    for name, task in example.tasks.items():
        kind = (kinds | {"entry": "on_policy"}).get(name.rpartition(".")[2], "control")
        wants, container = site.flyte.container(kind), task.container
        asks = {Resources.ResourceName.Name(r.name): r.value for r in container.resources.requests}
        assert asks.pop("GPU", "0") == {"control": "0", "data": "0"}.get(kind, "8")
        assert asks.pop("EPHEMERAL_STORAGE", None) == wants.disk
        assert asks == {"CPU": str(wants.cpu), "MEMORY": wants.memory}
        assert kind != "control" or asks == {"CPU": "1", "MEMORY": "4Gi"}
        # Set to either value, it would override the launch form's.
        assert not task.metadata.HasField("interruptible")
        assert container.resources.limits == container.resources.requests
        assert container.image == wants.image
        assert task.metadata.retries.retries == site.flyte.retries
        assert task.metadata.timeout.seconds == wants.timeout_hours * 3600
        secrets = [(s.env_var, s.group, s.key) for s in task.security_context.secrets]
        assert secrets == [(s.variable, s.group, s.key) for s in site.flyte.secrets]
        assert load_site({v.key: v.value for v in container.env}["K3_SITE"]) == site
        assert task.type == ("pytorch" if kind in ON_RANKS else "python-task")


def test_the_shipped_resource_attributes_admit_every_task(example, checkout):
    document = yaml.safe_load((checkout / "configs/flyte-resources.yaml").read_text())
    del document["project"], document["domain"]
    limits = ParseDict(document, TaskResourceAttributes()).limits
    for task in example.tasks.values():
        for asked in task.container.resources.limits:
            name = Resources.ResourceName.Name(asked.name).lower()
            amount = int if name in ("cpu", "gpu") else in_bytes
            assert amount(asked.value) <= amount(getattr(limits, name)), (task.id.name, name)


def test_a_training_task_is_a_pytorch_job_with_a_pod_for_each_node(example):
    job = example.tasks["k3.tasks.stages.training"].custom
    assert job["workerReplicas"]["replicas"] == 4
    elastic = job["elasticConfig"]
    assert [elastic[key] for key in ("minReplicas", "maxReplicas", "nprocPerNode")] == [4, 4, 8]
    assert job["runPolicy"] == {"cleanPodPolicy": "CLEANPOD_POLICY_RUNNING"}


@pytest.mark.parametrize("smaller", ["gpu=1", "cpu=12", "memory=128Gi"])
def test_a_sampling_container_that_is_smaller_than_a_node_runs_one_process(smaller):
    site = load_site("cluster", [f"flyte.sampling.{smaller}", "stages.budgets.parallel.data=2"])
    alone, meshed = (site.at(stage, "sampling") for stage in ("evaluate", "budgets"))
    assert (alone.compute.parallel.ranks, alone.gpus("sampling")) == (1, 1)
    assert meshed.compute.parallel.ranks == 16
    assert site.at("quantize", "on_policy").compute.parallel.ranks == 32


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


def check_as_the_first_task_would(name, site, sets, monkeypatch):
    """Apart from reading the recipe's data and models on the Hub."""
    monkeypatch.setenv("K3_SITE", site)
    monkeypatch.setattr("k3.pipeline.checks.ON_CLUSTER", True)
    monkeypatch.setattr("k3.pipeline.checks._try_files", lambda stage: None)
    site, sets = split_sets("", [*sets, "site.store=memory://store"])
    recipe = load_recipe(name, sets)
    if recipe.base:
        require_data_parallel(load_site(site).compute.parallel)
    wanted = dict.fromkeys(stages(recipe), Identity(settings="", source=""))
    check_site(Plan(recipe=recipe, site=load_site(site), wanted=wanted))


def test_every_recipe_s_launch_plan_starts_with_its_defaults(example, monkeypatch):
    plans = {n: p for n, p in example.launch_plans.items() if n not in example.workflows}
    assert {"k3.smoke", "k3.nano", "k3.one-node"} <= plans.keys() and "k3.k3-2.8t" not in plans
    for plan in plans.values():
        form = {name: p.default for name, p in plan.default_inputs.parameters.items()}
        sets = [line.scalar.primitive.string_value for line in form["sets"].collection.literals]
        recipe = form["recipe"].scalar.primitive.string_value
        check_as_the_first_task_would(recipe, "cluster", sets, monkeypatch)
    with pytest.raises(UserError, match="vLLM takes only"):
        check_as_the_first_task_would("smoke", "cluster", [], monkeypatch)


def test_the_small_site_takes_the_small_recipes_as_they_are(monkeypatch):
    site = load_site("small-cluster")
    for name in ("smoke", "nano"):
        assert adaptations(name, site) == []
        check_as_the_first_task_would(name, "small-cluster", [], monkeypatch)
    assert adaptations("one-gpu", site) is None
