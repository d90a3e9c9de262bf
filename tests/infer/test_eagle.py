"""A published model's EAGLE-3 draft: its training, its files, and speculation with it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.recipe import DraftConfig
from k3.errors import UserError
from k3.infer import hf
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.infer.site import open_served
from k3.model.cache import PagedCache
from k3.pipeline.graph import stages
from k3.pipeline.stages import draft as stage
from k3.records.batch import Batch, Example, offsets
from k3.train import Learner
from k3.train.eagle import DECAY, DraftDistillation
from tests.infer.test_transformers import GREEDY, NEVER, PROMPTS, text
from tests.rl.stage_bench import Bench, Killed

REQUESTS = [Request(prompt, 9 + i) for i, prompt in enumerate(PROMPTS)]


def config(**keys):
    optimizer = {"name": "adamw", "lr": 0.02}
    return DraftConfig(**{"steps": 30, "episodes": 1, "unroll": 3, "optimizer": optimizer} | keys)


def written(model, sampling, record=None):
    done = BuiltinEngine(model, Compute(), record=record).generate(REQUESTS, sampling)
    return [
        Example(p + c.tokens, np.float32([0] * (len(p) - 1) + [1] * len(c.tokens)))
        for p, c in zip(PROMPTS, done, strict=True)
    ]


def drafted(folder, **keys):
    """With a draft that knows the greedy replies to `PROMPTS` fairly well."""
    model, own = checkpoint.load(folder), config(temperature=0.2, **keys)
    objective = DraftDistillation(model, Compute(), own)
    objective.add_draft(examples := written(model, GREEDY, objective.record), 0)
    learner = Learner(model, own.optimizer, own.steps, Compute())
    for _ in range(own.steps):
        learner.step(objective, examples)
    return model


def test_speculation_writes_the_same_tokens_in_fewer_passes(published, architecture):
    model, compute = drafted(published(architecture), steps=15), Compute(max_sequences=3)
    plain, drafting = BuiltinEngine(model, compute), BuiltinEngine(model, compute, 3)
    for sampling in (Sampling(NEVER, 0.5), GREEDY):
        slow, fast = (engine.generate(REQUESTS, sampling) for engine in (plain, drafting))
        for a, b in zip(slow, fast, strict=True):
            assert a.tokens == b.tokens
            np.testing.assert_allclose(a.log_probs, b.log_probs, atol=1e-4)
    assert 1.5 * sum(c.passes for c in fast) < sum(c.passes for c in slow)


def test_the_unrolled_loss_is_that_of_guessing_token_by_token(published):
    model, own = checkpoint.load(published(hidden_size=128)), config(temperature=0.7, vocabulary=99)
    objective = DraftDistillation(model, Compute(), own)
    draft = objective.add_draft(examples := written(model, Sampling(NEVER))[:2], 0)
    total, ids = 0.0, draft.token_ids
    with torch.no_grad():
        for example in examples:
            tokens = torch.tensor(example.tokens)
            output = model(Batch.of([example.tokens[:-1]])).map(lambda x: x.bfloat16().float())
            top = (model.lm_head(output.hidden) / 0.7).topk(64)
            wanted = torch.zeros(len(tokens) - 1, 384).scatter(
                1, top.indices, top.values.softmax(1)
            )
            for start in np.flatnonzero(example.weights):
                cache, fed = PagedCache(1, model.device), tokens[1 : start + 2]
                features = draft.features(output.taps)[: start + 1]
                for step, place in enumerate(range(start + 1, len(wanted))[:3]):
                    cu = offsets([len(fed)])
                    hidden, features, _ = draft.predict(
                        features, model.embed_tokens(fed), cu, cache.extend(cu)
                    )
                    log_q = (draft.logits(hidden[-1:])[0] / 0.7).log_softmax(0)
                    total -= DECAY**step * float(wanted[place, ids] @ log_q[ids])
                    features, fed = features[-1:], tokens[place + 1 : place + 2]
        assert float(objective(model, Batch.pack(examples)).total) == pytest.approx(total, 1e-3)


def test_the_target_reads_nothing_again_that_it_wrote(published):
    model, losses, passes = checkpoint.load(published()), [], []
    model.register_forward_hook(lambda *_: passes.append(1))
    for records in (True, False):
        objective = DraftDistillation(model, Compute(), config())
        examples = written(model, Sampling(NEVER), objective.record if records else None)
        passes.clear()
        objective.add_draft(examples, 0)
        losses += [objective(model, Batch.pack(examples)).total.item() for _ in range(2)]
        assert len(passes) == (0 if records else 1)
    assert losses == pytest.approx([losses[0]] * 4, 1e-3)


def test_an_untrained_draft_already_copies_from_its_prompt(published):
    model = checkpoint.load(published(hidden_size=128))
    draft = DraftDistillation(model, Compute(), config()).add_draft([], 0)
    tokens, cu = torch.tensor(text(0, 20) * 2), offsets([39])
    with torch.no_grad():
        features = draft.features(model(Batch(tokens[:-1], cu)).taps)
        window = PagedCache(1, model.device).extend(cu)
        hidden = draft.predict(features, model.embed_tokens(tokens[1:]), cu, window)[0]
    right = (draft.logits(hidden).argmax(1)[:-1] == tokens[2:]).float()
    assert right[:19].mean() < 0.2 and right[19:].mean() > 0.7


@pytest.fixture
def saved(published, tmp_path):
    checkpoint.save(model := drafted(published(), vocabulary=100, steps=10), tmp_path)
    return model, tmp_path


def test_a_saved_draft_is_served(saved):
    model, folder = saved
    torch.testing.assert_close(checkpoint.load(folder).draft.state_dict(), model.draft.state_dict())
    tensors = load_file(folder / "eagle3/model.safetensors")
    assert tensors["t2d"].nonzero()[:, 0].tolist() == (tensors["d2t"] + torch.arange(100)).tolist()
    (fast,), (slow,) = (
        open_served(folder, Compute(), draft=draft).generate([REQUESTS[3]], GREEDY)
        for draft in (True, False)
    )
    assert fast.tokens == slow.tokens and fast.passes < slow.passes


def test_a_damaged_draft_is_refused_by_its_file(saved):
    folder = saved[1]
    weights, options = folder / "eagle3/model.safetensors", folder / "eagle3/config.json"
    tensors, good = load_file(weights), json.loads(options.read_text())
    save_file(tensors | {"d2t": tensors["d2t"] + 384}, weights)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged: d2t"):
        checkpoint.load(folder)
    weights.write_bytes(weights.read_bytes()[:100])
    faults = {
        r"model\.safetensors is damaged": good,
        "from a newer k3": good | {"k3_format": 2},
        "another shape": good | {"eagle_aux_hidden_state_layer_ids": [0, 1, 9]},
        r"config\.json is damaged": {"k3_format": 1},
    }
    for cause, document in faults.items():
        options.write_text(json.dumps(document))
        with pytest.raises(UserError, match=cause):
            checkpoint.load(folder)


def test_a_model_that_cannot_have_a_draft_is_refused_by_name(published, monkeypatch):
    narrow = published("bert", is_decoder=True, hidden_size=33, num_attention_heads=3)
    with pytest.raises(UserError, match="one even width, and this bert model's are 33 and 33"):
        hf.require_draftable(narrow, pytest.fail)
    hf.require_draftable(published(), pytest.fail)
    monkeypatch.setattr(hf._Rectangle, "_rewind", lambda *_: None)
    with pytest.raises(UserError, match="type lfm2 cannot speculate"):
        hf.require_draftable(published("lfm2"), lambda: published("lfm2"))


def anything(completions, **_):
    return [0.0] * len(completions)


@pytest.mark.parametrize("packed", [False, True])
def test_the_stage_adds_a_draft_and_leaves_the_target_as_it_is(published, tmp_path, packed):
    parent, prompts = tmp_path / "parent", tmp_path / "prompts.jsonl"
    checkpoint.save(checkpoint.load(published()), parent, packed=packed)
    load_renderer(published()).save(parent)
    prompts.write_text("".join(json.dumps({"prompt": f"Hello {n}"}) + "\n" for n in range(60)))
    domain = {"prompts": str(prompts), "rewards": [f"{__name__}:anything"], "max_tokens": 10}
    keys = {"steps": 30, "episodes": 24, "temperature": 0.1, "optimizer": {"lr": 0.02}}
    recipe = {"base": str(parent), "tasks": {"hello": domain}, "draft": keys}
    settings = stages(load_recipe(json.dumps(recipe)))["draft"].settings

    whole, broken = (Bench(tmp_path / name, model=parent) for name in ("whole", "broken"))
    metrics = stage.run(whole.job(), settings)
    assert metrics["tokens_per_pass"] == metrics["tokens_per_pass/hello"] > 1.1
    assert metrics["validation_loss"] < whole.curve[0]["validation_loss"]
    before, after = checkpoint.load(parent), checkpoint.load(whole.out)
    assert (whole.out / "mxfp4").exists() == packed and after.precision == before.precision
    torch.testing.assert_close(
        dict(after.plain_weights()), dict(before.plain_weights()), atol=0, rtol=0
    )
    if packed:
        with pytest.raises(Killed):
            stage.run(broken.job(dies_at=3), settings)
        stage.run(broken.job(), settings)
        resumed = checkpoint.load(broken.out).draft
        torch.testing.assert_close(resumed.state_dict(), after.draft.state_dict(), atol=0, rtol=0)
