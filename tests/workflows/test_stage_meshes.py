"""A site's `stages`: another mesh for each stage, in a run, in the doctor and on Flyte."""

import json
import subprocess

import pytest
from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import Resources

from k3.config import load_recipe, load_site
from k3.config.load import split_sets
from k3.config.site import STAGE_KINDS, covers
from k3.errors import UserError
from k3.pipeline.doctor import examine_entry
from k3.pipeline.graph import containers, stages, workloads
from k3.pipeline.planning import plan_lifecycle
from k3.pipeline.run import Run


def test_each_stage_gets_its_own_compute_and_keeps_its_key(bench):
    own = {"pretrain": {"micro_batch_tokens": 77, "threads": 1}, "pretrain-2": {"threads": None}}
    bench.change_site(stages=own | {"dpo": {"threads": 3}})
    bench.run(until="sft")
    seen = {n: (j.compute.micro_batch_tokens, j.compute.threads) for n, j in bench.jobs.items()}
    assert [seen[name] for name in ("pretrain-1", "pretrain-2", "sft")] == [
        (77, 1),
        (77, None),
        (8192, None),
    ]
    bench.change_site(stages={})
    assert bench.run(until="sft") == []


def test_an_override_that_restores_a_default_survives_the_trip_to_a_container():
    site, _ = split_sets("cluster", ["site.stages.rl.parallel={expert: 1, data: 32}"])
    site = load_site(site, ["site.compute.engine.name=builtin"])
    compute = site.at("rl-agent-max").compute
    assert (compute.parallel.expert, compute.parallel.nodes) == (1, 4)
    assert compute.engine.name == "builtin"
    assert site.at("reward-model").compute == site.compute


def test_every_stage_that_runs_a_model_can_be_named():
    graph = stages(recipe := load_recipe("smoke"))
    for name in workloads(recipe):
        assert graph[name].spec.container in containers(name)
        assert sum(covers(kind, name) for kind in STAGE_KINDS) == 1, name


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("distil: {threads: 1}", r"site.yaml:3: .*`distil` is no stage.*did you mean `distill`"),
        ("rl: {parallel: {dat: 2}}", r"site.yaml:3: unknown key .*did you mean `data`.*stages.rl"),
        ("rl: {parallel: {nodes: 2}}", r"site.yaml:3: .*1 ranks cannot be spread"),
        ("rl: {precision: bf16}", r"site.yaml:3: .*rl.precision cannot differ"),
        ("rl-agnet: {threads: 1}", r"`stages.rl-agnet` names no stage.*did you mean `rl-agent"),
    ],
)
def test_a_mistake_in_an_entry_is_named(entry, message, tmp_path):
    (tmp_path / "site.yaml").write_text(f"stages:\n  sft: {{threads: 1}}\n  {entry}\n")
    with pytest.raises(UserError, match=message):
        plan_lifecycle(load_recipe("smoke"), load_site(tmp_path / "site.yaml"))


def test_the_doctor_tries_an_entry_s_mesh():
    site = load_site("local", ["stages.rl.parallel={data: 2, nodes: 2}"])
    [finding] = examine_entry(site, "rl")
    assert (finding.check, finding.ok) == ("rl: collectives", False)


def test_on_flyte_each_stage_has_the_pods_of_its_mesh(package, tmp_path):
    entries = {
        "pretrain-2": {"parallel": {"data": 16, "nodes": 16}},
        "pretrain-3": {"parallel": {"data": 1, "expert": 2, "nodes": 1}},
    }
    site = json.dumps({"extends": "cluster", "store": str(tmp_path), "stages": entries})
    backend = package(site)
    assert backend.tasks["k3.tasks.doctor.entry__pretrain-2"].type == "pytorch"

    def run(task, folder, **inputs):
        literals = {n: {"scalar": {"primitive": {"string_value": v}}} for n, v in inputs.items()}
        folder.mkdir()
        (folder / "inputs.pb").write_bytes(LiteralMap(literals=literals).SerializeToString())
        command, pod, environment = backend.pod(task, folder, str(folder), {})
        subprocess.run(command, cwd=pod, env=environment, check=True)

    plan = plan_lifecycle(load_recipe("smoke"), load_site(site), "pretrain-3")
    started = Run(id="0", plan=plan, site_name="").model_dump_json()
    chapter = backend.tasks["k3.tasks.stages.chapter"]
    del chapter.security_context.secrets[:]
    run(chapter, tmp_path / "chapter", run=started, title="pretrain")
    job = DynamicJobSpec.FromString((tmp_path / "chapter/futures.pb").read_bytes())
    tasks = {task.id.name: task for task in job.tasks}
    of = {node.id: tasks[node.task_node.reference_id.name] for node in job.nodes}

    def pods(task):
        [gpus] = (r.value for r in task.container.resources.requests if r.name == Resources.GPU)
        return task.custom["workerReplicas"]["replicas"] if task.type == "pytorch" else 1, int(gpus)

    assert [pods(of[f"pretrain-{phase}"]) for phase in (1, 2, 3)] == [(4, 8), (16, 8), (1, 2)]

    # Its container finds the task, which then fails only for want of inputs.
    del of["pretrain-3"].security_context.secrets[:]
    run(of["pretrain-3"], tmp_path / "stage", stage="pretrain-3")
    assert b"parents" in (tmp_path / "stage/error.pb").read_bytes()
