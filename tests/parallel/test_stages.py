"""The stages after pretraining, each on four ranks against one process, from one small model."""

import json

import pytest
import torch
from on_ranks import compute, run_stage

from k3 import checkpoint
from k3.cli.benchmarks.rollouts import TASK, baseline_model
from k3.config import load_recipe
from k3.config.tasks import DOMAINS
from k3.pipeline.graph import stages

TOKENS = 256
MESHES = {
    "sft": {"expert": 2, "pipeline": 2},
    "reward-model": {"context": 2, "pipeline": 2},
    "rl-agent-max": {"data": 2, "expert": 2, "zero": 2},
    "distill": {"context": 2, "expert": 2},
    "draft": {"expert": 2, "pipeline": 2},
}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Without QAT, whose rounding would turn a difference of 1e-7 into one of a whole level."""
    pairs = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    rows = ({"prompt": f"{n}", "chosen": f"{n % 7}", "rejected": "9"} for n in range(80))
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"envs": [{"name": TASK.config.envs[0].name}], "max_tokens": 64}
    brief = {"steps": 2, "optimizer": {"lr": 3e-3, "final_lr": 1, "epsilon": 1e-6}}
    recipe = {
        "extends": "smoke",
        "tasks": dict.fromkeys(DOMAINS, task),
        "sft": brief
        | {
            "qat": False,
            "conversations": dict.fromkeys(DOMAINS, 0),
            "files": [{"path": str(pairs), "per_step": 5, "held_out": 0.1}],
            "validation_problems": 3,
        },
        "judge": {"reward_model": brief | {"pairs": str(pairs), "batch_pairs": 5}},
        "budgets": {"problems": 6, "samples": 1},
        "rl": {
            "problems": 5,
            "samples": 8,
            "policy": {"updates": 1},
            "optimizer": {"epsilon": 1e-6},
            "agent": {"max": {"lr": 3e-3, "budget": 1.0}},
        },
        "distill": brief | {"policy": {"updates": 1}},
        "draft": brief | {"episodes": 6, "unroll": 2},
    }
    judged = stages(load_recipe(json.dumps(recipe)))
    return judged | stages(load_recipe(json.dumps(recipe | {"judge": None})))


@pytest.fixture(scope="module")
def folders(graph, tmp_path_factory):
    """A model that answers in the chat format, its budgets, and a teacher that differs from it."""
    folder, site = tmp_path_factory.mktemp("novice"), compute(TOKENS)
    model, chat = baseline_model(site, 60)
    checkpoint.save(model, folder)
    chat.save(folder)
    made = (
        run_stage(graph[name], {"model": folder}, tmp_path_factory.mktemp(name), site)[1]
        for name in ("budgets", "sft")
    )
    return folder, *made


@pytest.mark.parametrize("name", MESHES)
def test_a_stage_on_four_ranks_equals_one_process(ranks, graph, folders, tmp_path, name):
    model, budgets, teacher = folders
    stage = graph[name]
    parents = {r: {"model": model, "budgets": budgets}.get(r, teacher) for r in stage.parents}
    curve, alone = run_stage(stage, parents, tmp_path / "one", compute(TOKENS))
    site = compute(TOKENS, **MESHES[name])
    ours, shared = ranks(run_stage, stage, parents, tmp_path / "four", site)[0]

    assert any(name.startswith("validation") for name in curve[0])
    assert curve[1:] and all(point["grad_norm"] > 0 for point in curve[1:])
    for actual, expected in zip(ours, curve, strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)
    actual, expected = (checkpoint.load(folder).state_dict() for folder in (shared, alone))
    if name == "draft":
        # Its experts are stored as MXFP4.
        actual, expected = (
            {n: t for n, t in state.items() if not (n.startswith("mtp") and ".experts." in n)}
            for state in (actual, expected)
        )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
