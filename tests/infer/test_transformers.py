"""The built-in engine on published architectures, against `transformers` itself."""

from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from k3 import checkpoint
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer import hf
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model.cache import PagedCache
from k3.records.batch import Example
from tests.published import VOCABULARY

NEVER = -1
GREEDY = Sampling(NEVER, temperature=0)


def text(seed, length):
    rng = Random(seed)
    return [rng.randrange(3, VOCABULARY) for _ in range(length)]


START = text(0, 18)
PROMPTS = [START + text(1, 4), text(2, 1), START + text(1, 4), START + text(3, 9), text(4, 5)]


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def log_probs(reference, prompt, tokens, temperature=1.0):
    logits = reference(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].numpy()


def check_against_transformers(folder, way):
    """Few rows, short passes and shared starts, so that every kind of pass is mixed in."""
    reference = plain(folder)
    engine = BuiltinEngine(checkpoint.load(folder), Compute(max_sequences=4, micro_batch_tokens=12))
    assert engine._target._forward.way == way
    requests = [Request(prompt, 5 + i) for i, prompt in enumerate(PROMPTS)]
    sampled = engine.generate(requests, Sampling(NEVER, 1.3))
    assert sampled[0].tokens != sampled[2].tokens[:5] and sampled[2].cached == len(PROMPTS[2])
    scores = engine.score(
        [Example(p + c.tokens) for p, c in zip(PROMPTS, sampled, strict=True)], 1.3
    )
    for prompt, c, score in zip(PROMPTS, sampled, scores, strict=True):
        np.testing.assert_allclose(
            c.log_probs, log_probs(reference, prompt, c.tokens, 1.3), atol=1e-4
        )
        np.testing.assert_allclose(c.log_probs, score[len(prompt) - 1 :], atol=1e-4)

    turn = PROMPTS[0] + sampled[0].tokens + text(5, 3)
    (second,) = engine.generate([Request(turn, 6)], GREEDY)
    ids = torch.tensor([turn])
    expected = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=6,
        do_sample=False,
        eos_token_id=[VOCABULARY],
    )
    assert (second.tokens, second.cached) == (expected[0, len(turn) :].tolist(), len(turn) - 4)


def test_cached_sampling_equals_transformers_own(published, architecture):
    ways = {"bloom": "padded", "lfm2": "padded", "qwen3_5_text": "padded", "mamba": "stepwise"}
    check_against_transformers(published(architecture), ways.get(architecture, "packed"))


def test_chunked_attention_is_not_taken_for_a_sliding_window(published):
    shape = {
        "attention_chunk_size": 8,
        "head_dim": 8,
        "intermediate_size_mlp": 64,
        "moe_layers": [],
    }
    check_against_transformers(published("llama4_text", **shape), "packed")


def test_sliding_windows_are_right_in_the_librarys_cache_too(published, monkeypatch):
    monkeypatch.setattr("k3.model.hf.TransformersLM._obstacle_to_packing", lambda *_: "a test")
    check_against_transformers(published("gpt_oss"), "padded")


def test_a_model_with_a_cache_of_its_own_is_read_again_and_says_so(published, caplog):
    check_against_transformers(published("rwkv", attention_hidden_size=32), "uncached")
    assert "reads the whole sequence again" in caplog.text


def test_a_way_that_gives_other_outputs_is_found_out(published, monkeypatch):
    model = checkpoint.load(published("lfm2"))
    assert hf._fault(hf.Decoder(model, "padded"), tentative=False) is None
    monkeypatch.setattr(hf._Rectangle, "padding", lambda _: None)
    assert "off by" in hf._fault(hf.Decoder(model, "padded"), tentative=False)


@pytest.mark.parametrize("prefix_cache_mb", [256, 1e-4], ids=["roomy", "too small"])
def test_a_groups_prompt_is_read_and_stored_once(published, fed, prefix_cache_mb):
    compute = Compute(engine={"prefix_cache_mb": prefix_cache_mb, "host_pool_mb": 0})
    engine = BuiltinEngine(checkpoint.load(published()), compute)
    engine.generate([Request(text(0, 300), 3)] * 8, Sampling(NEVER))
    assert sum(fed) == 300 + 8 * 2
    assert engine._target.cache.capacity < 2 * 300


def test_any_of_several_stop_ids_ends_a_completion(published):
    engine, stops = BuiltinEngine(checkpoint.load(published()), Compute()), set(range(0, 384, 8))
    requests = [Request([5, 6], 6)] * 20
    free = engine.generate(requests, Sampling(NEVER))
    stopped = engine.generate(requests, Sampling(stops))
    for whole, c in zip(free, stopped, strict=True):
        end = next((i + 1 for i, token in enumerate(whole.tokens) if token in stops), None)
        assert (c.tokens, c.finish) == (whole.tokens[:end], "stop" if end else "length")
    assert len({c.tokens[-1] for c in stopped if c.finish == "stop"}) > 2


def test_a_reply_ends_where_the_models_positions_do(published):
    engine = BuiltinEngine(
        checkpoint.load(published("gpt2", max_position_embeddings=16)), Compute()
    )
    (completion,) = engine.generate([Request(text(0, 10), 100)], GREEDY)
    assert (len(completion.tokens), completion.finish) == (6, "length")
    with pytest.raises(UserError, match=r"16 tokens leaves no room .* context of 16"):
        engine.submit(Request(text(0, 16), 1), GREEDY)


def test_requests_wait_for_room_in_the_kv_cache(published, fed):
    token_bytes = 2 * 2 * 2 * 8 * 4
    compute = Compute(engine={"kv_cache_mb": 25 * token_bytes / 2**20})
    engine = BuiltinEngine(checkpoint.load(published()), compute)
    engine.generate([Request([1], 9), Request([2], 9), Request([3], 99)], GREEDY)
    assert fed == [2] * 9 + [1] * 99


def test_the_trainers_own_weights_are_not_copied_and_others_are(published):
    model, other = checkpoint.load(published()), published(seed=1)
    engine, request = BuiltinEngine(model, Compute()), Request(PROMPTS[0], 4)
    engine.generate([request], GREEDY)
    writes = [weight._version for weight in model.parameters()]
    engine.load_weights(model.state_dict())
    assert writes == [weight._version for weight in model.parameters()]
    engine.load_weights(checkpoint.load(other).state_dict())
    (c,) = engine.generate([request], GREEDY)
    assert (c.version, c.cached) == (2, 0)
    np.testing.assert_allclose(
        c.log_probs, log_probs(plain(other), PROMPTS[0], c.tokens), atol=1e-4
    )


def test_pages_that_left_the_device_come_back_whole():
    cache, rows = PagedCache(3, torch.device("cpu")), np.array([1, 2])
    window = cache.extend(torch.tensor([0, 5]), torch.tensor([0]))
    stored = {"keys": torch.randn(5, 2, 3), "tokens": torch.arange(5)}
    window.carry("state", 1)
    for key, values in stored.items():
        window.append(key, values)
    states, ((pages,),) = cache.save(np.array([0]), np.array([0]), [5])
    block = (pages.read(),)
    cache.restore(rows, np.array([5, 5]), states.repeat(2, 1), [block, block])
    slots = cache.slots(rows, np.array([0, 0]), np.array([5, 5]))
    assert slots[:5].tolist() == slots[5:].tolist() != pages.slots.tolist()
    assert all(torch.equal(cache.histories[key][slots[:5]], stored[key]) for key in stored)
