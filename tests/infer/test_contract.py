"""What every engine owes its callers. vLLM takes part where there is a GPU and it is installed.

real_vllm/cases.py holds it to the same on a CPU, with a published model.
"""

import importlib.util
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from k3 import checkpoint
from k3.checkpoint import stream
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer.engine import Engine, Request, Sampling
from k3.infer.site import open_engine, open_served
from k3.infer.vllm import stand_in_tokenizer
from k3.model import K3, CausalLM, Quantization
from k3.records.batch import Example

NEVER = -1
PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 1], [5, 6, 7, 8, 9], [5, 6, *range(30)]]
VISION = dict(layers=1, width=64, heads=1, qkv_width=64, hidden=64, positions=(2, 2))  # noqa: C408
FOR_VLLM = {
    "vocab_size": 1024,
    "width": 512,
    "dense_hidden": 512,
    "kda": {"heads": 4, "head_dim": 128},
    "mla": dict(heads=8, q_rank=256, kv_rank=512, key_dim=128, shared_key_dim=64, value_dim=128),  # noqa: C408
    "moe": {"experts": 16, "chosen": 2, "shared": 1, "hidden": 256, "latent": 256},
}


@dataclass
class Subject:
    engine: Engine
    reference: CausalLM
    """The same weights, in fp32 on the CPU."""
    other: CausalLM
    tolerance: float

    def log_probs(self, request, tokens, temperature=1.0, model=None):
        """[tokens, vocabulary], from one pass of the whole model."""
        pixels = grids = None
        if request.pictures:
            pixels = torch.from_numpy(np.concatenate([p for p, _ in request.pictures]))
            grids = torch.tensor([grid for _, grid in request.pictures])
        ids = torch.tensor([[*request.tokens, *tokens[:-1]]])
        logits = (model or self.reference).logits(ids, pixels, grids)[0, -len(tokens) :]
        return (logits / temperature).log_softmax(-1).detach().numpy()

    def check(self, request, completion, temperature=1.0, model=None):
        table = self.log_probs(request, completion.tokens, temperature, model)
        expected = table[np.arange(len(table)), completion.tokens]
        assert np.abs(completion.log_probs - expected).mean() < self.tolerance
        return table


@pytest.fixture(params=[("builtin", 0), ("builtin", 3), ("vllm", 0), ("vllm", 3)], ids=str)
def subject(request, tiny):
    name, draft_tokens = request.param
    shape, site, tolerance = {"vision": VISION}, {}, 1e-5
    if name == "vllm":
        if not (torch.cuda.is_available() and importlib.util.find_spec("vllm")):
            pytest.skip("needs a GPU and vLLM")
        shape, site, tolerance = shape | FOR_VLLM, {"device": "cuda", "precision": "bf16"}, 0.05
    engine = {"name": name, "cache_tokens": 4096, "vllm": {"gpu_memory": 0.2, "context": 4096}}
    compute = Compute(max_sequences=3, engine=engine, **site)
    models = [tiny(seed, **shape) for seed in (0, 0, 1)]
    for model in models:
        model.lm_head.weight.data[model.config.placeholder] = 0
        model.lm_head.weight.data *= 3
    engine = open_engine(models[0].to(compute.device), compute, draft_tokens)
    yield Subject(engine, *models[1:], tolerance)
    engine.close()


def test_greedy_tokens_are_the_models_likeliest(subject):
    requests = [Request(prompt, 4 + 2 * i) for i, prompt in enumerate(PROMPTS)]
    completions = subject.engine.generate(requests, Sampling(NEVER, 0, alternatives=5))
    for request, c in zip(requests, completions, strict=True):
        assert (len(c.tokens), c.finish) == (request.max_tokens, "length")
        table = subject.check(request, c)
        assert (table.max(1) - c.log_probs).mean() < subject.tolerance
        likeliest = [list(alternatives.values()) for alternatives in c.alternatives]
        assert np.abs(likeliest + np.sort(-table)[:, :5]).mean() < subject.tolerance


def test_samples_carry_the_trainers_log_probabilities_and_experts(subject):
    requests = [Request(prompt, 8) for prompt in PROMPTS]
    completions = subject.engine.generate(requests, Sampling(NEVER, 1.3))
    assert completions[0].tokens != completions[2].tokens
    for request, c in zip(requests, completions, strict=True):
        subject.check(request, c, 1.3)
        tokens = [*request.tokens, *c.tokens]
        if isinstance(subject.reference, K3):
            config = subject.reference.config
            assert c.experts.shape == (len(tokens) - 1, config.layers - 1, config.moe.chosen)
        (score,) = subject.engine.score([Example(tokens, experts=c.experts)], 1.3)
        assert np.abs(c.log_probs - score[-8:]).mean() < subject.tolerance


def test_a_seed_repeats_and_the_stop_token_ends_a_completion(subject):
    request = Request(PROMPTS[0], 8, seed=7)
    (whole,) = subject.engine.generate([request], Sampling(NEVER, seed=1))
    stop = whole.tokens[3]
    (cut,) = subject.engine.generate([request], Sampling(stop, seed=2))
    assert (cut.tokens, cut.finish) == (whole.tokens[: whole.tokens.index(stop) + 1], "stop")


def test_a_paused_request_keeps_its_tokens_and_frees_its_claim(subject):
    engine, request = subject.engine, Request(PROMPTS[0], 1019)
    ticket = engine.submit(request, Sampling(NEVER, 0))
    while len(engine.peek(ticket).tokens) < 3:
        assert engine.step() == {}
    assert engine.pressure == 0.25
    with pytest.raises(RuntimeError, match="still open"):
        engine.load_weights(subject.other.state_dict())
    unstarted = engine.submit(request, Sampling(NEVER))
    seen = engine.peek(ticket, 1).tokens
    paused, empty = engine.pause([ticket, unstarted])
    assert (paused.tokens[1:], paused.finish, empty.tokens) == (seen, "paused", [])
    subject.check(request, paused)
    assert (engine.pressure, engine.step()) == (0, {})


@pytest.mark.parametrize(
    ("form", "asleep"), [("state", False), ("model", True), ("stream", False)], ids=str
)
def test_new_weights_leave_no_cached_prefix(subject, form, asleep):
    engine, request = subject.engine, Request([t % 50 for t in range(600)], 4)
    (first,) = engine.generate([request], Sampling(NEVER))
    if asleep:
        engine.sleep()
    other = subject.other
    forms = {"state": other.state_dict(), "model": other, "stream": stream.tensors(other)}
    engine.load_weights(forms[form])
    (second,) = engine.generate([request], Sampling(NEVER))
    subject.check(request, second, model=subject.other)
    assert (first.version, second.version, second.cached) == (0, 1, 0)


def test_waking_brings_back_the_same_weights_and_no_cached_prefix(subject):
    engine, request = subject.engine, Request([t % 50 for t in range(600)], 4)
    first, warm = (engine.generate([request], Sampling(NEVER))[0] for _ in range(2))
    engine.sleep()
    engine.wake()
    (woken,) = engine.generate([request], Sampling(NEVER))
    assert warm.cached > 0 and (woken.cached, woken.version) == (0, 0)
    assert woken.tokens == first.tokens
    subject.check(request, woken)


@pytest.mark.parametrize("limit", [{"top_k": 2, "alternatives": 2}, {"top_p": 0.3}], ids=str)
def test_log_probabilities_are_those_before_truncation(subject, limit):
    request = Request(PROMPTS[0], 6)
    (completion,) = subject.engine.generate([request], Sampling(NEVER, 1.3, **limit))
    table = subject.check(request, completion, 1.3)
    likelier = table > completion.log_probs[:, None] + 10 * subject.tolerance
    assert likelier.sum(1).max() < limit.get("top_k", np.inf)
    assert (np.exp(table) * likelier).sum(1).max() < limit.get("top_p", 1)


def test_the_same_tokens_with_another_picture_are_another_prompt(subject):
    rng, prompt = np.random.default_rng(0), [1, *[subject.reference.config.placeholder] * 2, 2]
    pictures = [(rng.standard_normal((8, 3, 14, 14), np.float32), (1, 2, 4)) for _ in range(2)]
    requests = [Request(prompt, 3, [picture]) for picture in pictures]
    done = subject.engine.generate(requests, Sampling(NEVER, 0))
    for request, completion in zip(requests, done, strict=True):
        subject.check(request, completion)
    assert not np.allclose(done[0].log_probs, done[1].log_probs)


def test_a_request_that_cannot_run_is_refused_alone(subject):
    good, model = Request([1, 2], 2), subject.reference
    faults = {
        "needs a prompt": replace(good, tokens=[]),
        "at least one token": replace(good, max_tokens=0),
        "limit of 4096": replace(good, max_tokens=4095),
        "must lie between": replace(good, tokens=[model.vocab_size]),
    }
    if isinstance(model, K3):
        faults["1 placeholders"] = replace(good, tokens=[model.config.placeholder])
    for cause, request in faults.items():
        with pytest.raises(UserError, match=cause):
            subject.engine.submit(request, Sampling(NEVER))
    subject.check(good, *subject.engine.generate([good], Sampling(NEVER)))


def test_a_packed_release_is_served_as_it_is(subject, tmp_path):
    model, compute = subject.reference, subject.engine.compute
    subject.engine.sleep()
    model.mtp.add_fusion()
    model.quantize(Quantization(weights=True))
    checkpoint.save(model, tmp_path, packed=True)
    stand_in_tokenizer(max(512, model.config.vocab_size)).save(tmp_path)
    request = Request(PROMPTS[3], 8)
    (completion,) = open_served(tmp_path, compute).generate([request], Sampling(NEVER))
    subject.check(request, completion)
