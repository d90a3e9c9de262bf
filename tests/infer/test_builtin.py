from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from k3.config.compute import Compute
from k3.infer import BuiltinEngine, Request, Sampling
from k3.infer.target import Target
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


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each forward pass of the target."""
    sizes, feed = [], Target.feed

    def counting(self, rows, batch, **options):
        sizes.append(len(batch.tokens))
        return feed(self, rows, batch, **options)

    monkeypatch.setattr(Target, "feed", counting)
    return sizes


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


def test_new_weights_leave_no_cached_prefix(tiny):
    engine, new = BuiltinEngine(tiny(), Compute()), tiny(seed=1)
    (first,) = engine.generate([Request(PROMPTS[3], 5)], GREEDY)
    engine.load_weights(new.state_dict())
    again = [Request([*PROMPTS[3], *first.tokens], 6)]
    (got,), (expected,) = (
        e.generate(again, GREEDY) for e in (engine, BuiltinEngine(new, Compute()))
    )
    np.testing.assert_array_equal(got.log_probs, expected.log_probs)
    assert (first.version, got.version) == (0, 1)


@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_samples_follow_the_models_distribution(tiny, draft_tokens):
    model, n, temperature = tiny(vocab_size=3), 6000, 0.8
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


def test_the_same_tokens_with_another_picture_are_another_prompt(tiny):
    model = tiny(vision=VISION)
    prompt, rng = [1, model.config.placeholder, 2], np.random.default_rng(0)
    pictures = [(rng.standard_normal((4, 3, 14, 14), np.float32), (1, 2, 2)) for _ in range(2)]
    engine = BuiltinEngine(model, Compute())
    done = engine.generate([Request(prompt, 3, [picture]) for picture in pictures], GREEDY)
    for c, picture in zip(done, pictures, strict=True):
        (score,) = engine.score([Example([*prompt, *c.tokens], pictures=[picture])])
        np.testing.assert_allclose(c.log_probs, score[2:], atol=1e-5)
    assert not np.allclose(done[0].log_probs, done[1].log_probs)


def test_a_sampled_placeholder_ends_the_completion(tiny):
    engine = BuiltinEngine(tiny(vocab_size=3, vision=VISION, image_token=2), Compute())
    done = engine.generate([Request([0], 30)] * 8, Sampling(NEVER))
    assert all(c.tokens.index(2) == len(c.tokens) - 1 for c in done)


def test_speculation_runs_in_bf16(tiny, kernels):
    engine = BuiltinEngine(tiny(), Compute(precision="bf16"), 2)
    (c,) = engine.generate([Request(PROMPTS[0], 6)], Sampling(NEVER))
    (exact,) = BuiltinEngine(tiny(), Compute()).score([Example(PROMPTS[0] + c.tokens)])
    assert 0 < np.abs(c.log_probs - exact[4:]).mean() < 0.1
