import dataclasses
import json
import os
import pkgutil
import sys
import time
from pathlib import Path

import fsspec
import pytest
import yaml
from flytekit import FlyteContextManager
from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import Literal

from k3.chat import train_tokenizer
from k3.checkpoint.description import write_description
from k3.config import load_recipe, load_site
from k3.errors import UserError
from k3.lineage.tracker import connect
from k3.pipeline.graph import of_kind, stages
from k3.pipeline.keys import KeyedStage
from k3.pipeline.models import find_model, find_run
from k3.pipeline.planning import plan_lifecycle
from k3.pipeline.run import Plan, Run
from k3.records.store import Store
from k3.seeds import derive
from k3.tasks.stages import chapter
from k3.workflows.deploy import deploy
from k3.workflows.distill import distill
from k3.workflows.import_checkpoint import import_checkpoint
from k3.workflows.lifecycle import lifecycle
from k3.workflows.post_train import post_train
from k3.workflows.specialize import specialize

GRAPH = stages(load_recipe("smoke"))
SPECIALISTS = of_kind(GRAPH, "specialist")
SHIPPING = ["quantize", "draft", "evaluate", "release"]


@pytest.fixture
def checkpoint(tmp_path, shape):
    folder = tmp_path / "official"
    folder.mkdir()
    write_description(shape, folder)
    train_tokenizer(["text"], 512).save(tmp_path / "official")
    return str(folder)


def nodes_of(title, *sets):
    """A chapter as a cluster would be handed it: each node's parents, and its task."""
    plan = plan_lifecycle(load_recipe("smoke", sets), load_site())
    settings = SerializationSettings(ImageConfig.auto(img_name="k3:test"), "p", "d", "v")
    context = FlyteContextManager.current_context()
    with FlyteContextManager.with_context(context.with_serialization_settings(settings)) as context:
        run = Run(id="0", plan=plan, site_name="")
        job = chapter.compile_into_workflow(context, chapter.task_function, run=run, title=title)
    return {n.id: (n.upstream_node_ids, n.task_node.reference_id.name) for n in job.nodes}


def test_each_specialist_is_a_node_that_waits_only_for_its_parents():
    nodes = nodes_of("teach", "rl.start_from=previous", "tasks.coding=null", "rl.agent.high=null")
    general = ["rl-general-max", "rl-general-high", "rl-general-low"]
    assert {name: sorted(parents) for name, (parents, _) in nodes.items()} == {
        "budgets": [],
        "rl-general-max": ["budgets"],
        "rl-general-high": ["budgets", "rl-general-max"],
        "rl-general-low": ["budgets", "rl-general-high"],
        "rl-agent-max": ["budgets"],
        "rl-agent-low": ["budgets", "rl-agent-max"],
        "distill": sorted([*general, "rl-agent-max", "rl-agent-low"]),
    }
    assert nodes["budgets"][1] == "k3.tasks.stages.sampling"
    assert nodes["distill"][1] == "k3.tasks.stages.on_policy"


def test_integers_cross_a_task_as_they_are(bench):
    """Flyte's structs would make them floats, and a float has no room for this one."""
    large = 2**63 - 1
    bench.run(sets=[f"seed={large}"], until="data")
    assert bench.jobs["data"].seed == derive(large, "data") != derive(float(large), "data")

    options = {"whole": large, "real": 2.0}
    recipe = load_recipe("smoke", [f"tasks.agent.envs.0.options={json.dumps(options)}"])
    run = Run(id="0", plan=Plan(recipe=recipe, site=load_site(), wanted={}), site_name="")
    context = FlyteContextManager.current_context()
    literal = TypeEngine.to_literal(context, run, Run, TypeEngine.to_literal_type(Run))
    sent = Literal.from_flyte_idl(literal.to_flyte_idl())
    arrived = TypeEngine.to_python_value(context, sent, Run).plan.recipe.tasks["agent"]
    assert repr(arrived.envs[0].options) == repr(options)


def test_a_stage_is_handed_its_parents_its_ancestry_and_a_seed_of_its_own(bench):
    assert bench.run() == list(GRAPH)
    for name, job in bench.jobs.items():
        parents = {role: folder.parent.name for role, folder in job.parents.items()}
        assert parents == GRAPH[name].parents
    assert {m.stage for m in bench.jobs["release"].ancestry} == GRAPH.keys() - {"release"}
    assert len({job.seed for job in bench.jobs.values()}) == len(GRAPH)

    assert bench.run(deploy, ["draft.steps=99"], model="distill") == SHIPPING[1:]
    assert bench.jobs["evaluate"].parents.keys() == GRAPH["evaluate"].parents.keys()


def test_a_setting_reruns_its_stage_and_exactly_the_stages_after_it(bench):
    bench.run(sets=["rl.start_from=previous"])
    ran = bench.run(sets=["rl.start_from=previous", "rl.agent.high.steps=99"])
    assert ran == ["rl-agent-high", "rl-agent-low", "distill", *SHIPPING]


def test_until_runs_only_what_a_stage_needs(bench):
    ran = bench.run(until="rl-agent-max")
    assert ran[-3:] == ["sft", "budgets", "rl-agent-max"]


def test_text_counts_by_content_and_not_by_path(bench, tmp_path):
    assert bench.run(until="tokenizer") == ["data", "tokenizer"]
    (tmp_path / "moved").mkdir()
    bench.text = bench.text.rename(tmp_path / "moved" / bench.text.name)
    assert bench.run(until="tokenizer") == []
    bench.text.write_text("Call me Ahab.")
    assert bench.run(until="tokenizer") == ["data", "tokenizer"]


def test_an_edit_that_changes_no_output_reruns_nothing_downstream(bench):
    bench.run(until="pack")
    assert bench.run(until="pack", sets=["data.held_out=0.125"]) == ["data"]


def test_the_precision_is_in_the_key_and_the_rest_of_the_site_is_not(bench):
    def run_with(**compute):
        bench.change_site(compute=compute)
        return bench.run(until="data")

    assert (run_with(), run_with(threads=1), run_with(precision="bf16")) == (["data"], [], ["data"])


def test_an_edit_reruns_a_stage_unless_reuse_keeps_it(bench, mlflow_uri):
    bench.run(until="pack")
    bench.code["tokenizer"] = "edited"
    assert bench.run(until="pretrain-1", reuse=["pack"]) == ["pretrain-1"]
    kept = bench.outcomes["tokenizer"]
    assert kept.reused and not bench.outcomes["data"].reused
    assert connect(mlflow_uri).get_run(kept.mlflow_run_id).data.tags["k3.reused"] == "True"
    assert bench.run(until="pretrain-1") == ["tokenizer", "pack", "pretrain-1"]


def test_an_edited_plug_in_changes_the_key_of_the_stages_that_use_it(tmp_path, monkeypatch):
    def identities(code):
        (tmp_path / "riddles.py").write_text(code)
        recipe = load_recipe("smoke", ["tasks.agent.envs=[{name: 'riddles:Riddles'}]"])
        names = ("rl-agent-max", "sft", "rl-coding-max")
        return [KeyedStage.of(stages(recipe)[name], recipe, "fp32").identity() for name in names]

    monkeypatch.syspath_prepend(tmp_path)
    before, after = identities("REWARD = 1"), identities("REWARD = 2")
    assert [a == b for a, b in zip(before, after, strict=True)] == [False, False, True]


def test_post_training_starts_from_a_checkpoint_that_was_imported_once(bench, checkpoint):
    assert bench.run(import_checkpoint, source=checkpoint) == ["import"]
    assert bench.run(post_train, model=checkpoint) == list(GRAPH)[list(GRAPH).index("sft") :]
    assert bench.jobs["sft"].parents["model"].parent.name == "import"
    assert "data" not in bench.jobs["evaluate"].parents


def test_distill_finds_specialists_takes_given_ones_and_trains_the_rest(bench, checkpoint):
    agents = [name for name in SPECIALISTS if "agent" in name]
    assert bench.run(specialize, model=checkpoint, domain="agent") == ["import", "budgets", *agents]
    teachers = {name: "rl-agent-low" for name in SPECIALISTS if "general" in name}
    coders = [name for name in SPECIALISTS if "coding" in name]
    assert bench.run(distill, model="sft", teachers=teachers) == [*coders, "distill"]
    assert bench.jobs["distill"].parents["rl-general-max"].parent.name == "rl-agent-low"


def test_a_run_works_in_an_object_store(bench, tmp_path):
    bench.change_site(store=f"memory://{tmp_path.name}")
    assert bench.run(until="tokenizer") == ["data", "tokenizer"]
    assert bench.run(until="pack") == ["pack"]
    outcome = find_run(Store(load_site(bench.site).store_url)).outcomes["pack"]
    assert outcome.path.startswith("memory://")


@pytest.mark.parametrize(
    ("workflow", "inputs", "message"),
    [
        (lifecycle, {"until": "stf"}, "--until cannot be `stf`; did you mean `sft`?"),
        (lifecycle, {"reuse": ["sft"]}, "the store has no sft artifact"),
        (lifecycle, {"sets": ["tasks.coding.envs.0.name=nonesuch"]}, "nonesuch"),
        (specialize, {"model": "sft", "domain": "codng"}, "did you mean `coding`?"),
        (deploy, {"model": "nowhere"}, "`nowhere` is no folder"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(bench, capsys, workflow, inputs, message):
    with pytest.raises(SystemExit, match="2"):
        bench.run(workflow, **inputs)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert bench.store.volume.names("") == []


def test_a_checkpoint_without_a_tokenizer_is_refused_before_it_is_copied(bench, checkpoint, capsys):
    Path(checkpoint, "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match="2"):
        bench.run(post_train, model=checkpoint)
    assert "no tokenizer" in capsys.readouterr().err
    assert not bench.jobs


def test_editing_an_environment_or_a_later_phase_leaves_pretraining_alone():
    recipes = load_recipe("smoke"), load_recipe("smoke", ["pretrain.phases.3.context=512"])
    before, after = (KeyedStage.of(stages(r)["pretrain-3"], r, "fp32") for r in recipes)
    assert before.identity() == after.identity()
    assert "k3/train/muon.py" in before.code().files
    assert not any(name.startswith(("k3/envs", "k3/rl")) for name in before.code().files)


def test_a_run_that_does_not_fit_is_refused_with_a_mesh_that_does(bench, capsys):
    bench.change_site(hardware={"memory": "1200M"})
    large = ["pretrain.batch_tokens=100000", "model.width=512", "model.layers=12"]
    assert bench.run(sets=large, until="pack") == ["data", "tokenizer", "pack"]
    with pytest.raises(SystemExit, match="2"):
        bench.run(sets=large, until="pretrain-1")
    message = capsys.readouterr().err.splitlines()[-1]
    assert "pretrain-1 needs" in message and "which has 1.2 GB" in message and not bench.jobs

    bench.change_site(**yaml.safe_load(message.split("`")[1]))
    assert bench.run(sets=large, until="pretrain-1") == ["pretrain-1"]
    # What is in the store needs no memory.
    bench.change_site(hardware={"memory": "1M"})
    assert bench.run(sets=large, until="pretrain-1") == []


def test_a_run_in_the_middle_is_sized_by_its_model_and_not_by_its_recipe(
    bench, checkpoint, shape, capsys
):
    assert bench.run(deploy, ["model.width=65536"], model=checkpoint) == ["import", *SHIPPING]
    wide = shape.model.model_copy(update={"width": 2**20, "layers": 1024})
    write_description(dataclasses.replace(shape, model=wide), Path(checkpoint))
    with pytest.raises(SystemExit, match="2"):
        bench.run(deploy, model=checkpoint)
    assert "does not fit the site" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"expert": 3}, "does not divide 8 experts"),
        ({"data": 2, "nodes": 2}, "torchrun"),
    ],
)
def test_a_mesh_that_cannot_be_built_is_refused_before_any_work(bench, capsys, parallel, message):
    bench.change_site(compute={"parallel": parallel})
    with pytest.raises(SystemExit, match="2"):
        bench.run()
    assert message in capsys.readouterr().err and not bench.jobs


def test_vllm_that_the_ranks_cannot_share_is_refused(bench, capsys):
    engine = {"name": "vllm", "vllm": {"tensor_parallel": 2}}
    bench.change_site(compute={"parallel": {"data": 3}, "engine": engine})
    with pytest.raises(SystemExit, match="2"):
        sizes = "{kv_rank: 512, key_dim: 128, shared_key_dim: 64, value_dim: 128}"
        bench.run(sets=[f"model.mla={sizes}"])
    assert "it must divide the 3 ranks" in capsys.readouterr().err and not bench.jobs


def test_a_run_tells_its_stages_own_time_from_the_rest(bench):
    bench.during["tokenizer"] = lambda job: time.sleep(0.2)
    bench.run(until="tokenizer")
    run = find_run(bench.store)
    assert 0.2 <= run.outcomes["tokenizer"].working_seconds < run.outcomes["tokenizer"].seconds
    assert 0 < run.startup_seconds < run.seconds - sum(o.seconds for o in run.outcomes.values())


def test_a_set_overrides_a_key_of_the_site(bench, capsys):
    bench.run(until="data", sets=["site.compute.micro_batch_tokens=77"])
    assert bench.jobs["data"].compute.micro_batch_tokens == 77
    with pytest.raises(SystemExit, match="2"):
        bench.run(sets=["site.compute.thread=1"])
    assert "--set site.compute.thread=1: unknown key `compute.thread`" in capsys.readouterr().err


def test_a_model_in_a_bucket_is_fetched_by_the_stage_that_imports_it(
    bench, checkpoint, s3_url, home, capsys
):
    for name in ("model.safetensors", "training_args.bin"):
        Path(checkpoint, name).write_text(name)
    fsspec.filesystem("s3").put(f"{checkpoint}/", f"{s3_url}/", recursive=True)
    assert bench.run(deploy, model=s3_url) == ["import", *SHIPPING]
    assert bench.store.get(bench.outcomes["distill"].address).config["path"] == s3_url
    assert not list(home.rglob("*.safetensors"))
    assert bench.run(import_checkpoint, source=s3_url) == []

    copy = find_model(bench.store, s3_url)
    left = [file.name for file in Path(checkpoint).iterdir() if not (copy / file.name).exists()]
    assert left == ["training_args.bin"]
    assert (copy / "model.safetensors").read_text() == "model.safetensors"
    with pytest.raises(SystemExit, match="2"):
        bench.run(import_checkpoint, source=f"{s3_url}/tokenizer.json")
    assert "holds no model" in capsys.readouterr().err


def test_a_recipe_at_a_url_finds_its_parent_files_and_modules_beside_it(s3_url, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    files = {
        "common.yaml": "{base: ./model, rl: {steps: 7}}",
        "job/mine.yaml": "extends: ../common\ntasks:\n  a: {prompts: p.jsonl, rewards: ['far:f']}",
        "job/far.py": "from far_neighbour import f",
        "job/far_neighbour.py": "def f(prompts, completions): return 'found'",
        "job/typo.yaml": "extends: smoke\nsed: 1",
        "site.yaml": "{extends: gpu, store: runs}",
    }
    fsspec.filesystem("s3").pipe(
        {f"{s3_url}/{name}": text.encode() for name, text in files.items()}
    )
    recipe = load_recipe(f"{s3_url}/job/mine.yaml")
    assert (recipe.name, recipe.rl.steps, recipe.base.path) == ("mine", 7, f"{s3_url}/model")
    assert recipe.tasks["a"].prompts == f"{s3_url}/job/p.jsonl"
    assert pkgutil.resolve_name("far:f")([], []) == "found"
    site = load_site(f"{s3_url}/site.yaml")
    assert (site.compute.device, site.store) == ("cuda", f"{s3_url}/runs")
    for name, message in {
        f"{s3_url}/job/typo.yaml": "typo.yaml:2: unknown key `sed`",
        f"{s3_url}/none.yaml": "none.yaml: cannot be read: there is no such file",
        "extends: smoke seed: 1": "on one line needs braces",
    }.items():
        with pytest.raises(UserError, match=message):
            load_recipe(name)
