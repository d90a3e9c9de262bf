"""Every stage from SFT to the release, with the weights sharded over four ranks.

Each stage starts from what the ranks made of the stages before it, and so does the one process that
it is held against.
"""

import json
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
from on_ranks import compute
from whole_run import calibrated, greedy, make, read

from k3 import checkpoint
from k3.chat import load_renderer
from k3.cli.benchmarks.rollouts import SHAPE, baseline_model
from k3.config import load_recipe
from k3.config.experiment import Measures
from k3.data.corpus import CorpusEntry, write_split
from k3.pipeline.graph import Stage, TaskScoreSettings, TextScoreSettings, stages
from k3.records.message import Message
from k3.records.results import RESULTS_FILE, Results

TOKENS = 256
ALONE = compute(TOKENS)
SHARDED = {
    "k3": compute(TOKENS, data=2, expert=2, zero=3),
    "llama": compute(TOKENS, data=4, zero=3),
}
STAGES = ["sft", "dpo", "reward-model", "budgets", "rl-a-max", "rl-a-low", "distill", "average"]
STAGES += ["quantize", "draft", "evaluate", "release"]


def recipe(family, folder, base, steps=2, qat=False):
    """A whole run has no QAT, which would turn a difference of 1e-7 into one of a whole level."""
    pairs = folder / "pairs.jsonl"
    rows = ({"prompt": f"{n}", "chosen": f"{n % 7}", "rejected": "9"} for n in range(80))
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    optimizer = {"lr": 3e-3, "final_lr": 1, "warmup": 0, "epsilon": 1e-5}
    optimizer["name"] = "muon" if family == "k3" else "adamw"
    brief = {"steps": steps, "optimizer": optimizer}
    on_policy = brief | {"policy": {"updates": 1}, "validation_problems": 4}
    efforts = {"max": {"budget": 2.0}, "low": {"budget": 1.0, "steps": 1}}
    document = {
        "base": str(base),
        "tasks": {"a": {"envs": [{"name": "whole_run:OneTurn"}], "max_tokens": 14}},
        "qat": qat,
        "sft": brief | {"files": [{"path": str(pairs), "per_step": 5, "held_out": 0.1}]},
        "dpo": brief | {"pairs": str(pairs), "batch_pairs": 5},
        "judge": {"reward_model": brief | {"pairs": str(pairs), "batch_pairs": 5}},
        "budgets": {"problems": 6, "samples": 2},
        "rl": on_policy | {"problems": 5, "samples": 4, "a": efforts},
        "distill": on_policy | {"problems": 3},
        "quantize": True,
        "draft": brief
        | {"episodes": 6, "batch_episodes": 4, "unroll": 2, "validation_problems": 4},
        "evaluate": {"problems": 6, "draft_problems": 5, "text_tokens": 1024},
    }
    document["evaluate"]["controls"] = {"average": True}
    if family == "llama":
        prompts = folder / "prompts.jsonl"
        prompts.write_text("".join(json.dumps({"prompt": f"Hello {n}"}) + "\n" for n in range(200)))
        task = {"prompts": str(prompts), "rewards": ["whole_run:polite"], "max_tokens": 4}
        document["evaluate"]["sampled"] = True
        document["tasks"] = {"a": task}
        if not qat:  # GPTQ, and then one step under QAT.
            sizes = {"episodes": 8, "validation_episodes": 4, "batch_episodes": 5, "steps": 1}
            replay = {"passages": 8, "context": 8}
            document["quantize"] = sizes | {"replay": replay, "optimizer": optimizer}
    return stages(load_recipe(json.dumps(document)))


@dataclass
class Run:
    family: str
    graph: dict
    folder: object
    folders: dict
    made: dict = field(default_factory=dict)

    def parents(self, ranks, name):
        roles = self.graph[name].parents
        return {r: self.folders.get(p) or self.sharded(ranks, p)[0].out for r, p in roles.items()}

    def sharded(self, ranks, name):
        """By rank. A stage that runs no model has one process on any site."""
        if name not in self.made:
            stage = self.graph[name]
            arguments = stage, self.parents(ranks, name), self.folder / name
            if stage.spec.on_ranks:
                self.made[name] = ranks(make, *arguments, SHARDED[self.family])
            else:
                self.made[name] = [make(*arguments, ALONE)]
        return self.made[name]

    def alone(self, ranks, name):
        if (key := f"{name} alone") not in self.made:
            parents = self.parents(ranks, name)
            self.made[key] = make(self.graph[name], parents, self.folder / key, ALONE)
        return self.made[key]


@pytest.fixture(scope="module", params=SHARDED)
def run(request, published, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp("run")
    base = published() if family == "llama" else folder / "base"
    if family == "k3":
        with mock.patch.dict(SHAPE, layers=2, block_size=1):
            model, chat = baseline_model(ALONE, 60)
        checkpoint.save(model, base)
        chat.save(base)
    return Run(family, recipe(family, folder, base), folder, {"base": base})


def assert_same_curves(ours, theirs):
    for actual, expected in zip(ours.curve, theirs.curve, strict=True):
        # The ranks write more files, each with a header.
        actual, expected = (point | {"bytes": 0} for point in (actual, expected))
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)


def assert_same_model(ranks, run, shared, alone):
    actual, expected = (checkpoint.load(folder).state_dict() for folder in (shared, alone))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    chat = load_renderer(alone)
    prompts = [chat.render([Message("user", f"{digit}")]).tokens for digit in range(5)]
    assert ranks(greedy, shared, SHARDED[run.family], prompts)[0] == greedy(alone, ALONE, prompts)


def assert_same_results(name, ours, theirs):
    if name == "budgets":
        assert (ours / "budgets.json").read_text() == (theirs / "budgets.json").read_text()
        return
    actual, expected = (Results.loads((own / RESULTS_FILE).read_bytes()) for own in (ours, theirs))
    assert actual.transcripts == expected.transcripts != ()
    for a, b in zip(actual.findings, expected.findings, strict=True):
        assert (a.key, a.n) == (b.key, b.n)
        numbers = (np.array([own.value, own.low, own.high], float) for own in (a, b))
        np.testing.assert_allclose(*numbers, rtol=1e-3, atol=1e-4, err_msg=a.key)
    for a, b in zip(actual.mixes, expected.mixes, strict=True):
        assert (a.reader, a.weights) == (b.reader, pytest.approx(b.weights, abs=1e-5))


@pytest.mark.parametrize("name", STAGES)
def test_a_sharded_stage_equals_one_process(ranks, run, name):
    assert list(run.graph) == ["base", *STAGES]
    stage, shares, alone = run.graph[name], run.sharded(ranks, name), run.alone(ranks, name)
    assert_same_curves(shares[0], alone)
    if stage.spec.trains and (run.family, name) != ("k3", "quantize"):
        steps = [point["grad_norm"] for point in alone.curve if "grad_norm" in point]
        assert steps and min(steps) > 0
    if name in ("budgets", "evaluate"):
        assert_same_results(name, shares[0].out, alone.out)
        replies = [share.replies for share in shares]
        assert min(replies) > 0 and sum(replies) == alone.replies
    else:
        assert_same_model(ranks, run, shares[0].out, alone.out)
    # A published model's draft is stored beside a copy of its parent's files.
    if shares[1:] and stage.spec.makes == "model" and (run.family, name) != ("llama", "draft"):
        assert any(file.endswith(".safetensors") for file in shares[0].delivered)


@pytest.mark.parametrize("name", ["sft", "rl-a-max"])
def test_a_sharded_step_under_qat_equals_one_process(ranks, run, tmp_path, name):
    graph = recipe(run.family, tmp_path, run.folders["base"], steps=1, qat=True)
    rounded = Run(run.family, graph, tmp_path, run.parents(ranks, name))
    rounded.folders = {p: rounded.folders[role] for role, p in graph[name].parents.items()}
    shared, alone = rounded.sharded(ranks, name)[0], rounded.alone(ranks, name)
    assert checkpoint.load(shared.out).precision.weights
    assert_same_model(ranks, run, shared.out, alone.out)


def test_ranks_that_divide_documents_read_them_as_one_process_does(ranks, run):
    documents = [CorpusEntry(f"{number} " * (1 + number % 7)) for number in range(20)]
    base = run.folders["base"]
    actual = ranks(read, base, SHARDED[run.family], documents)[-1]
    torch.testing.assert_close(actual, read(base, ALONE, documents), rtol=1e-5, atol=0)


def test_ranks_that_divide_the_experts_round_them_as_one_process_does(ranks, published):
    folder = published("gpt_oss")
    actual, expected = ranks(calibrated, folder, SHARDED["llama"])[-1], calibrated(folder, ALONE)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    stored = dict(checkpoint.load(folder).plain_weights())
    assert sum(not torch.equal(stored[name], weight) for name, weight in actual.items()) == 4


@pytest.mark.parametrize("run", ["k3"], indirect=True)
@pytest.mark.parametrize("kind", ["score-text", "score-tasks"])
def test_a_trial_is_scored_on_the_ranks_of_a_pipeline(ranks, run, tmp_path, kind):
    for split in ("dev", "test"):
        write_split(tmp_path, split, [CorpusEntry(f"{split} {n} " * 9) for n in range(9)])
    common = {"measures": Measures(problems=6, text_bytes=400), "rounded": False}
    tasks = {"a": {"envs": [{"name": "whole_run:Judged"}], "max_tokens": 14}}
    judge = run.graph["rl-a-max"].settings.judge
    settings = {
        "score-text": TextScoreSettings(**common, context=16),
        "score-tasks": TaskScoreSettings(
            **common, tasks=tasks, effort="max", efforts=("max",), judge=judge
        ),
    }
    stage, parents = Stage(kind, kind, {}, settings[kind]), {"model": run.folders["base"]}
    parents |= {"data": tmp_path, "judge": run.sharded(ranks, "reward-model")[0].out}
    site = compute(TOKENS, pipeline=2, expert=2)
    alone = make(stage, parents, tmp_path / "one", ALONE)
    assert_same_curves(ranks(make, stage, parents, tmp_path / "four", site)[0], alone)
    assert min(alone.curve[-1].values()) > 0


@pytest.mark.parametrize("name", ["budgets", "evaluate"])
def test_a_stopped_stage_goes_on_from_its_episodes_on_other_ranks(ranks, run, tmp_path, name):
    """K3 stops on four ranks and ends in one process, and the other model the other way round."""
    stops_on = 4 if run.family == "k3" else 1

    def attempt(count, stop_after=None):
        arguments = run.graph[name], run.parents(ranks, name), tmp_path
        if count == 1:
            return [make(*arguments, ALONE, stop_after)]
        return ranks(make, *arguments, SHARDED[run.family], stop_after)

    unbroken = run.alone(ranks, name)
    stopped = attempt(
        stops_on, unbroken.replies // 12 if stops_on == 4 else unbroken.replies * 3 // 4
    )
    resumed = attempt(5 - stops_on)
    assert all(own.stopped for own in stopped) and not any(own.stopped for own in resumed)
    assert 0 < sum(own.replies for own in resumed) < unbroken.replies
    assert_same_results(name, resumed[0].out, unbroken.out)
