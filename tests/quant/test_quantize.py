"""The `quantize` stage."""

import importlib
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.errors import UserError
from k3.model import Quantization
from k3.pipeline.graph import stages
from k3.pipeline.stages.quantize import prove_packed
from k3.records.batch import Batch, Example
from k3.train import loading
from tests.rl.stage_bench import Bench, Killed

SMALL = {"episodes": 16, "validation_episodes": 8, "replay": {"passages": 16, "context": 32}}
EXAMPLES = [Example(list(range(1, 60)))]


def flat(completions, **_):
    return [0.0] * len(completions)


@pytest.fixture
def run(published, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Hello {n}"}) + "\n" for n in range(200)))
    domain = {"prompts": str(prompts), "rewards": [f"{__name__}:flat"], "max_tokens": 8}

    def run_stage(keys, *, base=None, tasks=True, folder="first", **job):
        base = base or published()
        recipe = {"base": str(base), "quantize": SMALL | keys}
        recipe |= {"tasks": {"hello": domain}} if tasks else {}
        stage = stages(load_recipe(json.dumps(recipe)))["quantize"]
        bench = Bench(tmp_path / folder, model=base)
        module = importlib.import_module(f"k3.pipeline.stages.{stage.module}")
        bench.metrics = module.run(bench.job(**job), stage.settings)
        return bench

    return run_stage


def test_reported_divergences_are_those_of_the_export_in_plain_transformers(
    run, published, tmp_path, monkeypatch
):
    from k3.pipeline.stages import qat

    seen, divergences = [], qat._divergences
    monkeypatch.setattr(qat, "_divergences", lambda *a: seen.append(a[2]) or divergences(*a))
    done = run({"steps": 8, "keep": "last", "optimizer": {"lr": 5e-4}})
    checkpoint.export(done.out, tmp_path / "export")
    parent, export = map(AutoModelForCausalLM.from_pretrained, (published(), tmp_path / "export"))
    for name, examples in (("kl", seen[0].episodes), ("text_kl", seen[0].passages)):
        each = []
        for example in examples:
            tokens = torch.tensor([example.tokens[:-1]])
            p, q = (m(tokens).logits[0].detach().log_softmax(-1) for m in (parent, export))
            kl = (p.exp() * (p - q)).sum(-1)
            each.append(kl if example.weights is None else kl[example.weights > 0])
        assert done.metrics[name] == pytest.approx(float(torch.cat(each).mean()), rel=1e-2)
    metrics = done.metrics
    assert metrics["kl_ratio"] == metrics["kl"] / metrics["plain_kl"] < 1
    assert metrics["kl"] != metrics["calibrated_kl"] < metrics["plain_kl"]
    assert torch.equal(export.lm_head.weight, parent.lm_head.weight)
    assert load_renderer(done.out).stop_ids == load_renderer(published()).stop_ids


def test_training_alone_gains_and_a_killed_run_ends_with_the_same_bytes(run):
    keys = {"calibration_tokens": 0, "steps": 16, "batch_episodes": 8, "optimizer": {"lr": 5e-4}}
    whole = run(keys)
    assert whole.metrics["kl_ratio"] < 1 and "calibrated_kl" not in whole.metrics
    with pytest.raises(Killed):
        run(keys, folder="second", dies_at=3)
    resumed = run(keys, folder="second")
    weights = "mxfp4/model.safetensors"
    assert (resumed.out / weights).read_bytes() == (whole.out / weights).read_bytes()


def test_training_that_harms_hands_on_the_calibrated_model(run):
    done = run({"steps": 2, "optimizer": {"lr": 0.1}})
    assert done.metrics["kl"] == done.metrics["calibrated_kl"]
    assert "no step validated better" in done.warnings[0]


def test_a_recipe_without_tasks_calibrates_on_what_the_model_writes(run, published):
    done = run({"steps": 0}, base=published("granitemoe"), tasks=False)
    assert done.metrics["kl"] == done.metrics["calibrated_kl"] > 0
    assert checkpoint.load(done.out).precision == Quantization(weights=True)


def test_a_model_that_had_qat_is_only_packed(run, published, tmp_path):
    model = checkpoint.load(published())
    model.quantize(Quantization(weights=True))
    checkpoint.save(model, tmp_path / "base")
    load_renderer(published()).save(tmp_path / "base")
    done = run({}, base=tmp_path / "base", tasks=False)
    assert done.metrics["logit_difference"] == 0 and "kl" not in done.metrics
    assert "packed as it is" in done.warnings[0]


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"qat": True, "quantize": {"steps": 5}}, "for a base without qat"),
        ({"quantize": {"replay": None}}, "quantize needs text"),
    ],
)
def test_keys_that_could_do_nothing_are_refused(published, recipe, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe(json.dumps({"base": str(published())} | recipe))


@pytest.fixture
def packed(tiny, tmp_path):
    model = tiny()
    model.quantize(Quantization(weights=True, activations=True))
    checkpoint.save(model, tmp_path, packed=True)
    return model


def test_the_proof_allows_another_kernels_rounding(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("k3.checkpoint.read.UNPACKED_BYTES", 0)
    packed.norm.register_forward_hook(lambda _, __, x: x * (1 + 1e-6))
    assert 0 < prove_packed(tmp_path, packed, EXAMPLES, Compute())["logit_difference"] < 1e-3


@pytest.mark.parametrize("name", ["layers.2.block_sparse_moe.experts.w2", "lm_head"])
def test_the_proof_finds_one_changed_weight(packed, tmp_path, name):
    packed.get_parameter(f"{name}.weight").data.view(-1)[-1] += 0.05
    with pytest.raises(RuntimeError, match=name):
        prove_packed(tmp_path, packed, EXAMPLES, Compute())


def test_the_proof_finds_other_logits_from_equal_weights(packed, tmp_path):
    packed.norm.eps = 1.0
    with pytest.raises(RuntimeError, match="logits are"):
        prove_packed(tmp_path, packed, EXAMPLES, Compute())


def test_a_large_teacher_keeps_packed_what_qat_rounds(tiny, tmp_path, monkeypatch):
    (model := tiny()).quantize(Quantization(weights=True))
    checkpoint.save(model, tmp_path)
    monkeypatch.setattr("k3.checkpoint.read.UNPACKED_BYTES", 0)
    exact, small = (loading.frozen(tmp_path, Compute(), master=m) for m in (True, False))
    packed = [any("weight_packed" in name for name in m.state_dict()) for m in (exact, small)]
    assert packed == [False, True]
    batch = Batch.pack(EXAMPLES)
    torch.testing.assert_close(small(batch).hidden, model(batch).hidden, atol=1e-4, rtol=0)
