"""The recipe decides which stages there are."""

import pkgutil

import pytest

import k3.pipeline.stages
from k3.config import load_recipe
from k3.errors import UserError
from k3.pipeline.graph import SPECS, stages

SMOKE = set(stages(load_recipe("smoke")))
BASE = """base: owner/model
tasks: {sums: {envs: [{name: arithmetic}]}, books: {envs: [{name: ledger}]}}
rl: {steps: 2}
"""


def specialists(domain):
    return {f"rl-{domain}-{effort}" for effort in ("low", "high", "max")}


@pytest.mark.parametrize(
    ("dropped", "gone", "new"),
    [
        ("tasks.coding", specialists("coding"), set()),
        ("rl.coding", specialists("coding"), set()),
        ("rl.agent.high", {"rl-agent-high"}, set()),
        ("sft", {"sft"}, set()),
        ("budgets", {"budgets"}, set()),
        ("distill", {"distill"}, {"average"}),
        ("rl", {name for name in SMOKE if "rl-" in name} | {"budgets", "distill"}, set()),
        *((stage, {stage}, set()) for stage in ("quantize", "draft", "evaluate", "release")),
    ],
)
def test_null_drops_what_extends_brought(dropped, gone, new):
    graph = stages(load_recipe("smoke", [f"{dropped}=null"]))
    assert set(graph) == SMOKE - gone | new
    assert all(set(stage.parents.values()) <= set(graph) for stage in graph.values())


@pytest.mark.parametrize(
    ("sets", "middle"),
    [
        ([], ["rl-sums", "rl-books", "distill"]),
        (["tasks.books=null"], ["rl-sums"]),
        (["distill=null"], ["rl-sums", "rl-books", "average"]),
        (["rl=null", "quantize=true", "draft=true"], ["quantize", "draft"]),
        (
            ["rl.books=null", "rl.sums={max: {}, low: {budget: 0.5}}"],
            ["budgets", "rl-sums-max", "rl-sums-low", "distill"],
        ),
    ],
)
def test_with_a_base_only_what_is_asked_for_runs(sets, middle):
    graph = stages(load_recipe(BASE, sets))
    assert list(graph) == ["base", *middle, "evaluate", "release"]
    assert graph["release"].parents["model"] == middle[-1]


def test_a_base_takes_the_place_of_inherited_pretraining():
    graph = stages(load_recipe("smoke", ["base=owner/model"]))
    assert list(graph)[:2] == ["base", "sft"] and graph["sft"].parents == {"model": "base"}


def test_a_domain_may_not_take_the_name_of_a_key_of_rl():
    with pytest.raises(UserError, match="may not be named `steps`"):
        load_recipe(BASE.replace("books", "steps"))


def test_every_kind_of_stage_has_its_module():
    modules = {module.name for module in pkgutil.iter_modules(k3.pipeline.stages.__path__)}
    assert {spec.module for spec in SPECS.values()} <= modules
