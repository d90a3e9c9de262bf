"""The `evaluate` stage, on graphs of several shapes."""

import json
import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.data.corpus import CorpusEntry, write_split
from k3.eval import evaluator, text
from k3.eval.deployment import Rounding
from k3.eval.evaluator import EpisodeResult, LoadedModel
from k3.eval.plan import EvalPlan, score_keys
from k3.eval.statistics import Sample
from k3.infer.builtin import BuiltinEngine
from k3.model import Quantization
from k3.model.eagle import Eagle, EagleShape
from k3.pipeline.graph import stages
from k3.pipeline.job import Job
from k3.pipeline.stages import evaluate
from k3.records.batch import Example
from k3.records.message import Message
from k3.records.results import RESULTS_FILE, Results
from k3.records.storage import Storage
from k3.records.store import WorkFolder
from k3.rl.rollout import Player
from tests.published import VOCABULARY

TOSS = {"envs": [{"name": "coins:Toss"}], "max_tokens": 8}


@pytest.fixture
def measure(tmp_path, recipe):
    """Runs a recipe's stage with `folder(stage)` as each model. Its keys must be those foretold."""

    def run(loaded, folder, texts=(), absent=(), compute=None):
        if isinstance(loaded, dict):
            loaded = load_recipe(json.dumps(loaded))
        stage = stages(loaded)["evaluate"]
        parents = {m.name: folder(m.name) for m in stage.settings.models if m.name not in absent}
        parents |= {"data": tmp_path} if texts else {}
        work = WorkFolder(Storage(tempfile.mkdtemp(dir=tmp_path)), "key")
        job = Job("evaluate", 0, parents, tmp_path, compute or Compute(), work, lambda *_: None)
        metrics = evaluate.run(job, stage.settings)
        results = Results.loads((tmp_path / RESULTS_FILE).read_bytes())
        found = {finding.key: finding for finding in results.findings}
        assert sorted(found) == sorted(score_keys(EvalPlan.of(stage.settings, parents), texts))
        assert len(found) == len({(f.stage, f.measure) for f in results.findings})
        assert len(found) == len(results.findings)
        return found, results, metrics

    return run


@pytest.fixture
def scripted(monkeypatch):
    """Stands models in by their skill: in each domain, each solves that many first problems."""

    def stand_in(skills, copies=(), spent=lambda name, effort: 1):
        log = SimpleNamespace(loaded=[], played=[])

        def load(name, *_):
            def attempt(assignments, seed, temperature):
                domain, effort = assignments[0].task.domain, assignments[0].effort
                log.played.append((name, domain, temperature))
                asked = Message("user", "Say which side the coin shows")
                said = [asked, Message("assistant", asked.text if name in copies else "H")]
                hits = np.arange(len(assignments)) < skills[name][domain]
                return [
                    EpisodeResult(float(h), spent(name, effort), 1, 1, [True], said) for h in hits
                ]

            log.loaded.append(name)
            playing = contextmanager(lambda: (yield SimpleNamespace(attempt=attempt)))
            return SimpleNamespace(name=name, model=None, playing=playing)

        def loss(loaded, _):
            nats = np.full(4, 10.0 if loaded.name == "base" else 10.4)
            return Sample("text_loss", "loss", nats, np.full(4, 5.0))

        monkeypatch.setattr(LoadedModel, "load", load)
        monkeypatch.setattr(text, "text_loss", loss)
        return log

    return stand_in


def test_each_stage_stands_beside_its_start_and_its_control(measure, scripted):
    skills = {
        "base": {"a": 2, "b": 0},
        "sft": {"a": 8, "b": 4},
        "rl-a": {"a": 18},
        "rl-b": {"b": 2},
        "more-sft-a": {"a": 19},
        "average": {"a": 10, "b": 4},
        "distill": {"a": 15, "b": 3},
    }
    log = scripted(skills, copies={"distill"})
    targets = [
        {"score": "rl-*/gain/success/*/greedy", "at_least": 0.1},
        {"score": "distill/success/*/greedy", "above": "average/success/*/greedy"},
        {"score": "gain/text_loss", "at_most": 0.05},
    ]
    controls = {"average": True, "more_sft": {"a": 3}}
    document = {"base": "owner/model", "tasks": {"a": TOSS, "b": TOSS}, "rl": {}}
    document["sft"] = {"steps": 1, "conversations": {"a": 1, "b": 1}}
    document["evaluate"] = {"problems": 20, "controls": controls, "targets": targets}
    found, results, metrics = measure(document, str)

    assert sorted(log.loaded) == sorted(skills)
    assert sorted(log.played) == sorted((m, d, 0) for m in skills for d in skills[m])
    gains = {(g.stage, g.over, g.name): g for g in results.gains}
    assert {key: round(20 * g.difference.value, 6) for key, g in gains.items()} == {
        ("sft", "base", "a"): 6,
        ("sft", "base", "b"): 4,
        ("rl-a", "sft", "a"): 10,
        ("rl-a", "more-sft-a", "a"): -1,
        ("rl-b", "sft", "b"): -2,
        ("more-sft-a", "sft", "a"): 11,
        ("average", "sft", "a"): 2,
        ("average", "sft", "b"): 0,
        ("distill", "sft", "a"): 7,
        ("distill", "sft", "b"): -1,
        ("distill", "average", "a"): 5,
        ("distill", "average", "b"): -1,
        ("release", "base", "a"): 13,
        ("release", "base", "b"): 3,
        ("release", "base", "repeats"): 20,
        ("release", "base", "text loss"): 0.8,
    }
    keys = [("rl-a", "sft", "a"), ("rl-b", "sft", "b"), ("release", "base", "repeats")]
    assert [gains[key].direction for key in keys] == [1, 0, -1]
    kept = [found[key].value for key in ("distill/kept/a", "average/kept/a", "distill/kept/b")]
    assert kept == pytest.approx([0.7, 0.2, 0])
    assert {key: f.met for key, f in found.items() if f.target} == {
        "rl-a/gain/success/a/greedy": True,
        "rl-b/gain/success/b/greedy": False,
        "distill/success/a/greedy": True,
        "distill/success/b/greedy": False,
        "gain/text_loss": True,
    }
    assert metrics["targets_missed"] == 2


def test_a_specialist_is_held_to_its_gain_its_length_and_its_budget(measure, scripted, monkeypatch):
    lengths = {"sft": {"low": 9, "high": 8, "max": 9}}
    own = {"low": 5, "high": 9, "max": 8}
    skills = {"sft": 10, "rl-a-max": 11, "rl-a-high": 11, "rl-a-low": 11, "distill": 11, "base": 0}
    scripted(
        {name: {"a": hits} for name, hits in skills.items()},
        spent=lambda name, effort: lengths.get(name, own)[effort],
    )
    monkeypatch.setattr(evaluate, "replace", lambda own, **new: type(own)(**vars(own) | new))
    monkeypatch.setattr(evaluate, "measure_budgets", lambda *_: [SimpleNamespace(base=10)] * 20)
    ladder = {"max": {"budget": 2}, "high": {"budget": 0.8}, "low": {"budget": 0.5}}
    targets = [t.model_dump() for t in load_recipe("nano").evaluate.targets if "rl-" in t.score]
    document = {"base": "owner/model", "tasks": {"a": TOSS}, "rl": {"a": ladder}}
    document["sft"] = {"steps": 1, "conversations": {"a": 1}}
    document["evaluate"] = {"problems": 20, "sampled": True, "targets": targets}
    found, _, _ = measure(document, str)
    assert {f.measure: (round(f.value, 2), f.met) for f in found.values() if f.target} == {
        "a: gain over SFT at max": (0.05, False),
        "a: tokens at high": (9, True),
        "a: tokens at max": (8, False),
        "a: success within low's budget, gain over SFT": (0.55, True),
        "a: success within high's budget, gain over SFT": (-0.5, False),
    }
    assert found["distill/kept"].value == pytest.approx(1)


def test_targets_stay_with_the_recipe_that_sets_them():
    assert load_recipe("nano").evaluate.targets and not load_recipe("smoke").evaluate.targets


class Strict:
    def marks(self, cases):
        return [[0.25] for _ in cases]


class Counted(BuiltinEngine):
    """Like vLLM's, it holds the device until it sleeps."""

    awake = 0

    def __init__(self, *arguments):
        assert not Counted.awake
        super().__init__(*arguments)
        Counted.awake = 1

    def sleep(self):
        Counted.awake = 0


def test_k3s_own_graph_gives_the_scores_that_gates_may_name(
    measure, recipe, tosser, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluator, "open_engine", Counted)
    monkeypatch.setattr(evaluate, "open_judge", lambda config, *_: config and Strict())
    gates = [
        {"score": "success/general/max", "at_least": 0.95},
        {"score": "success/coding/max", "at_least": 0.9},
    ]
    path = recipe(
        {"gates": gates, "draft_problems": 2},
        agent={"envs": [{"name": "coins:Judged"}, {"name": "coins:Toss"}], "max_tokens": 40},
        coding={"envs": [{"name": "coins:Sandboxed"}], "max_tokens": 40},
    )
    sources = "[{path: python-stdlib, domain: code}]"
    loaded = load_recipe(path, ["judge={generative: {model: m}}", f"data.sources={sources}"])
    write_split(tmp_path, "test", [CorpusEntry("one two"), CorpusEntry("two three", "code")])
    absent = [own.name for own in loaded.specialists if own.domain != "general"]
    compute, texts = Compute(sandbox={"retries": 7}), ["code", "general"]
    found, results, metrics = measure(loaded, lambda _: tosser, texts, absent, compute)

    assert found["success/agent/Judged/max"].value == pytest.approx(0.25, abs=0.05)
    assert [verdict.passed for verdict in results.verdicts] == [False, True]
    assert (results.passed, metrics["gates_failed"]) == (False, 1)
    assert {gain.difference.value for gain in results.gains} == {0}, "they are all one model"
    assert {"distill/general_success_at_max", "rl/general_gain_over_sft_at_max"} <= metrics.keys()
    assert {score.subject for score in results.scores} == {"sft", "specialist", "student"}
    assert {turn.text for turn in results.transcripts[0].turns} in ({"Toss", "H"}, {"Toss", "T"})
    assert results.acceptance and results.mixes and len(results.needle) == 3


def test_the_cost_of_rounding_is_that_of_the_logits(loaded, tosser):
    rounded = checkpoint.load(tosser)
    rounded.quantize(precision := Quantization(weights=True))
    rows = [np.random.default_rng(n).integers(0, 300, n) for n in (9, 20)]
    examples = [Example(row, (np.arange(len(row) - 1) > 2).astype(np.float32)) for row in rows]
    packed, plain = Rounding.of(loaded, examples, rounded, precision)
    for cost in (packed, plain):
        for index, row in enumerate(torch.tensor(row) for row in rows):
            with torch.no_grad():
                p, q = (
                    m.logits(row[None])[0, 3:-1].log_softmax(1) for m in (loaded.model, rounded)
                )
            kl = torch.nn.functional.kl_div(q, p, reduction="sum", log_target=True).item()
            loss = torch.nn.functional.nll_loss(q, row[4:], reduction="sum").item()
            assert kl > 1e-3 and cost.kl[index] == pytest.approx(kl, rel=1e-2)
            assert cost.rounded_loss[index] == pytest.approx(loss, rel=1e-3)
        assert cost.tokens.tolist() == [5, 16] and loaded.model.precision == Quantization()


def test_the_shortest_recipe_scores_a_published_model_by_its_reward(measure, published, tmp_path):
    rows = (json.dumps({"prompt": f"Say {n}", "worth": n % 3}) for n in range(200))
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    task = {"prompts": str(prompts), "rewards": ["coins:worth"], "max_tokens": 4}
    document = {"base": "owner/model", "tasks": {"support": task}, "rl": {"steps": 1}}
    document["evaluate"] = {"text_tokens": 256}
    found, results, _ = measure(document, lambda name: published(seed=int(name == "base")))
    mean, gain = found["success/support/greedy"], found["rl-support/gain/success/support/greedy"]
    assert 10 <= mean.value <= 20 and not mean.percent and (gain.value, gain.n) == (0, mean.n)
    assert not (results.needle or results.mixes or results.scores) and results.transcripts


def test_a_published_model_s_whole_graph_is_sampled_once(measure, published, tmp_path, monkeypatch):
    played, play = [], Player._played

    def counted(self, assignments, places, seed, temperature):
        played.append((len(places), temperature))
        return play(self, assignments, places, seed, temperature)

    monkeypatch.setattr(Player, "_played", counted)
    folders = {"base": published(seed=1), "quantize": tmp_path / "q", "draft": tmp_path / "d"}
    model, chat = checkpoint.load(published()), load_renderer(published())
    model.quantize(Quantization(weights=True))
    for name in ("quantize", "draft"):
        checkpoint.save(model, folders[name], packed=True)
        chat.save(folders[name])
    draft = Eagle(EagleShape(32, VOCABULARY, VOCABULARY, (0, 1, 2), 2048))
    draft.initialize(torch.arange(VOCABULARY), *torch.randn(2, VOCABULARY, 32), 0)
    draft.save(folders["draft"])
    tasks = {"a": "instructions", "b": "function_calls"}
    tasks = {name: {"envs": [{"name": env}], "max_tokens": 6} for name, env in tasks.items()}
    rule = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    (file := tmp_path / "if.jsonl").write_text(json.dumps({"key": 1, "prompt": "Hi"} | rule))
    benchmark = {"env": {"name": "instructions", "file": str(file)}, "max_tokens": 4}
    document = {"base": "owner/model", "tasks": tasks, "rl": {}, "quantize": True, "draft": {}}
    document["sft"] = {"steps": 1, "conversations": {"a": 1, "b": 1}}
    document["evaluate"] = {"problems": 3, "draft_problems": 2, "text_tokens": 256} | {
        "controls": {"average": True, "more_sft": {"a": 1, "b": 1}},
        "benchmarks": {"ifeval": benchmark},
    }
    found, results, _ = measure(document, lambda name: folders.get(name, published()))

    # In each domain: base, sft, rl, more-sft, distill, average and quantize; then the draft.
    assert Counter(played) == {(3, 0): 2 * 7, (2, 0): 2, (1, 0): 2}
    assert found["draft/unchanged"].value == 1 <= found["draft/tokens_per_pass"].value
    assert found["quantize/kl_ratio"].value == pytest.approx(1), "it was plainly rounded"
    overall = [gain.name for gain in results.gains if gain.stage == "release"]
    assert overall == ["a", "b", "repeats", "ifeval", "text loss"]


def test_without_tasks_the_loss_on_text_is_that_of_transformers(measure, published, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (file := tmp_path / "prose.txt").write_text(prose := "Hello there, how are you today?")
    folders = {"base": published(seed=1), "dpo": published(), "quantize": tmp_path / "packed"}
    model = checkpoint.load(folders["dpo"])
    model.quantize(Quantization(weights=True))
    checkpoint.save(model, folders["quantize"], packed=True)
    load_renderer(folders["dpo"]).save(folders["quantize"])
    document = {"base": "owner/model", "dpo": {"pairs": str(file), "steps": 1}, "quantize": True}
    found, _, _ = measure(document | {"evaluate": {"text": str(file)}}, folders.get)

    ids = AutoTokenizer.from_pretrained(folders["base"])(prose, add_special_tokens=False).input_ids
    ids = torch.tensor([[load_renderer(folders["base"]).tokenizer.bos, *ids]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < text.UNSCORED, -100)
    expected = AutoModelForCausalLM.from_pretrained(folders["base"])(ids, labels=labels).loss.item()
    assert found["base/text_loss"].value == pytest.approx(expected, rel=1e-4)
    assert found["gain/text_loss"].value == pytest.approx(
        found["text_loss"].value / expected - 1, abs=1e-4
    )
    assert found["quantize/kl"].value > 0
    assert found["quantize/kl_ratio"].value == pytest.approx(1), "it had no QAT"
