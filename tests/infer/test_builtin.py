from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from scipy import stats

from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model import Quantization
from k3.model.moe import pack_experts
from k3.records.batch import Example

NEVER = -1
GREEDY = Sampling(NEVER, temperature=0)
PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 1], [5, 6, 7, 8, 9], [5, 6, *range(30)]]
VISION = {"layers": 1, "width": 16, "heads": 2, "qkv_width": 16, "hidden": 16, "positions": (2, 2)}


def naive_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.logits(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_greedy_output_equals_running_the_whole_model_for_each_token(tiny, kernels, draft_tokens):
    model = tiny()
    engine = BuiltinEngine(model, Compute(max_sequences=3, micro_batch_tokens=8), draft_tokens)
    requests = [Request(prompt, 4 + 2 * i) for i, prompt in enumerate(PROMPTS)]
    for request, completion in zip(requests, engine.generate(requests, GREEDY), strict=True):
        assert completion.tokens == naive_greedy(model, request.tokens, request.max_tokens)
        assert completion.finish == "length"


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_a_second_turn_reads_only_its_new_tokens_and_gives_the_same(tiny, fed, draft_tokens):
    model = tiny(vocab_size=4)
    engine = BuiltinEngine(model, Compute(), draft_tokens)
    (first,) = engine.generate([Request([1, 2, 3], 9)], GREEDY)
    prompt = [1, 2, 3, *first.tokens, 0, 1]
    fed.clear()
    (second,) = engine.generate([Request(prompt, 12)], GREEDY)
    assert fed[0] == 3
    assert second.tokens == naive_greedy(model, prompt, 12)


def test_a_prompt_and_a_shared_start_are_read_once(tiny, fed):
    start, tools = list(range(20)), list(range(100, 140))
    prompts = [[*start, *tools, 1, 2], [*start, 7], [*start, *tools, 3]] * 4
    BuiltinEngine(tiny(), Compute()).generate([Request(p, 1) for p in prompts], GREEDY)
    assert fed == [20, 40 + 1, 2 + 1]


@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_samples_follow_the_models_distribution(tiny, draft_tokens):
    model, n, temperature = tiny(vocab_size=3), 3000, 0.8
    model.lm_head.weight.data *= 1.5
    engine = BuiltinEngine(model, Compute(max_sequences=n), draft_tokens)
    completions = engine.generate([Request([1, 2], 4)] * n, Sampling(NEVER, temperature))
    outcomes = torch.cartesian_prod(*[torch.arange(3)] * 4)
    logits = model.logits(torch.cat([torch.tensor([[1, 2]]).expand(81, 2), outcomes], 1))[:, 1:-1]
    chances = (logits / temperature).softmax(-1).gather(2, outcomes[..., None]).prod(1)[:, 0]
    counts = Counter(tuple(c.tokens) for c in completions)
    expected = chances.detach().double().numpy()
    observed = [counts[tuple(outcome)] for outcome in outcomes.tolist()]
    assert stats.chisquare(observed, expected / expected.sum() * n).pvalue > 0.001
    assert (np.mean([c.passes for c in completions]) < 3.5) == bool(draft_tokens)


@pytest.mark.parametrize("draft_tokens", [0, 4])
def test_a_completion_ends_at_its_first_stop_with_the_scores_of_its_tokens(tiny, draft_tokens):
    engine = BuiltinEngine(tiny(vocab_size=5), Compute(), draft_tokens)
    completions = engine.generate([Request([1, 2], 8)] * 40, Sampling(0, 1.3))
    scores = engine.score([Example([1, 2, *c.tokens]) for c in completions], 1.3)
    assert {c.finish for c in completions} == {"stop", "length"}
    for c, score in zip(completions, scores, strict=True):
        assert 0 not in c.tokens[:-1]
        assert (c.finish == "stop") == (c.tokens[-1] == 0)
        assert len(c.experts) == len(c.tokens) + 1
        np.testing.assert_allclose(c.log_probs, score[1:], atol=1e-5)


def test_the_slow_half_of_a_batch_is_paused(tiny):
    requests = [Request([limit], limit) for limit in (2, 3, 50, 50)]
    done = BuiltinEngine(tiny(), Compute()).generate(requests, Sampling(NEVER, pause_at=0.5))
    assert [(len(c.tokens), c.finish) for c in done[1:3]] == [(3, "length"), (3, "paused")]


def test_a_sampled_placeholder_ends_the_completion(tiny):
    engine = BuiltinEngine(tiny(vocab_size=3, vision=VISION, image_token=2), Compute())
    done = engine.generate([Request([0], 30)] * 8, Sampling(NEVER))
    assert all(c.tokens.index(2) == len(c.tokens) - 1 for c in done)


def test_speculation_runs_in_bf16(tiny, kernels):
    engine = BuiltinEngine(tiny(), Compute(precision="bf16"), 2)
    (c,) = engine.generate([Request(PROMPTS[0], 6)], Sampling(NEVER))
    (exact,) = BuiltinEngine(tiny(), Compute()).score([Example(PROMPTS[0] + c.tokens)])
    assert 0 < np.abs(c.log_probs - exact[4:]).mean() < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_nothing_else_that_happens_changes_a_seeds_tokens(tiny, seed):
    """Requests come, pause and resume at random, with small caches, chunks and a draft."""
    rng, model = Random(seed), tiny(vocab_size=6)
    plain = BuiltinEngine(model, Compute(engine={"prefix_cache_mb": 0}))
    small = {"prefix_cache_mb": 0.05, "host_pool_mb": 0.1, "block_tokens": 8, "cache_tokens": 300}
    small["serve"] = {"prefill_tokens": 20, "draft_sequences": 2}
    compute = Compute(max_sequences=4, micro_batch_tokens=24, engine=small)
    busy = BuiltinEngine(model, compute, 3, serving=seed % 2 == 1)
    texts, requests = [[rng.randrange(6) for _ in range(50)] for _ in range(2)], []
    for index in range(20):
        tail = [rng.randrange(6) for _ in range(rng.choice([0, 0, 5]))]
        prompt = rng.choice(texts)[: rng.choice([3, 24, 40, 50])] + tail
        requests.append(Request(prompt, rng.randint(1, 12), seed=index))
    sampling = Sampling(NEVER, 0.9, top_p=0.95)
    got, queue, tickets, cached = [[] for _ in requests], list(range(20)), {}, 0
    while queue or tickets:
        while queue and rng.random() < 0.6:
            request = requests[index := queue.pop()]
            left = request.max_tokens - len(got[index])
            resumed = Request([*request.tokens, *got[index]], left, seed=index)
            tickets[busy.submit(resumed, sampling)] = index
        ended = busy.step()
        if (running := sorted(tickets.keys() - ended.keys())) and rng.random() < 0.2:
            (ended[ticket],) = busy.pause([ticket := rng.choice(running)])
            queue.append(tickets[ticket])
        for ticket, completion in ended.items():
            got[tickets.pop(ticket)] += completion.tokens
            cached += completion.cached
    assert got == [c.tokens for c in plain.generate(requests, sampling)]
    assert cached > 0 and busy.pressure == 0


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.6), (4, 0.7), (0, 0.0)])
def test_top_k_and_top_p_keep_what_transformers_keeps(tiny, top_k, top_p):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    model = tiny(vocab_size=8)
    logits = model.logits(torch.tensor([[1]]))[:, -1] / 1.5
    logits = warpers.TopPLogitsWarper(top_p)(
        None, warpers.TopKLogitsWarper(top_k or 8)(None, logits)
    )
    sampling = Sampling(NEVER, 1.5, top_p=top_p, top_k=top_k)
    done = BuiltinEngine(model, Compute()).generate([Request([1], 1)] * 200, sampling)
    assert {c.tokens[0] for c in done} == set(logits[0].isfinite().nonzero()[:, 0].tolist())


def test_long_prompts_yield_to_a_short_request_and_then_take_the_whole_pass(tiny, fed):
    classes = [{"prompt_tokens": 10, "share": 0.5}, {"prompt_tokens": 999, "share": 0.5}]
    serve = {"classes": classes, "prefill_tokens": 64, "long_prefill_tokens": 8}
    engine = BuiltinEngine(tiny(), Compute(engine={"serve": serve}), serving=True)
    engine.generate([Request([1] * 60, 1), Request([2] * 60, 1), Request([3] * 5, 3)], GREEDY)
    assert fed == [5 + 8, 1 + 8, 1 + 8, 64, 32]


def test_a_pass_never_ends_inside_a_picture(tiny, fed):
    model = tiny(vision=VISION)
    picture = (np.ones((24, 3, 14, 14), np.float32), (1, 4, 6))
    prompt = [1, 2, *[model.config.placeholder] * 6, 3, 4]
    engine = BuiltinEngine(model, Compute(micro_batch_tokens=4))
    (c,) = engine.generate([Request(prompt, 1, [picture])], GREEDY)
    assert fed == [8, 2]
    (score,) = engine.score([Example([*prompt, *c.tokens], pictures=[picture])])
    np.testing.assert_allclose(c.log_probs, score[-1:], atol=1e-5)


def test_rounded_experts_are_held_while_a_request_is_open_and_train_after(tiny):
    model = tiny()
    model.quantize(Quantization(weights=True))
    engine, stack = BuiltinEngine(model, Compute()), model.layers[1].block_sparse_moe.experts.w1
    ticket = engine.submit(Request([1], 9), GREEDY)
    engine.step()
    held = stack.held
    engine.step()
    assert held is not None and stack.held is held and torch.is_grad_enabled()
    engine.pause([ticket])
    model.logits(torch.tensor([[1, 2]])).sum().backward()
    assert stack.weight.grad.any()


def test_packed_experts_decode_as_the_rounded_ones_do(tiny, kernels, monkeypatch):
    rounded, packed = tiny(), tiny()
    for model in (rounded, packed):
        model.quantize(Quantization(True, True))
    pack_experts(packed)
    monkeypatch.delattr("k3.model.moe.PackedStack.unpack")
    requests = [Request(prompt, 4) for prompt in PROMPTS]
    ours, theirs = (
        BuiltinEngine(m, Compute()).generate(requests, GREEDY) for m in (packed, rounded)
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a.log_probs, b.log_probs)


def test_a_long_text_is_scored_in_short_passes_as_in_one(tiny):
    model, passes = tiny(), []
    [written] = BuiltinEngine(model, Compute()).generate([Request([1, 2], 68)], Sampling(()))
    examples = [Example([1, 2, *written.tokens], experts=np.roll(written.experts, 1, 0))]
    [whole] = BuiltinEngine(model, Compute()).score(examples)
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0].tokens)))
    [parts] = BuiltinEngine(model, Compute(micro_batch_tokens=32)).score(examples)
    assert passes == [32, 32, 5]
    np.testing.assert_allclose(parts, whole, atol=1e-5)
