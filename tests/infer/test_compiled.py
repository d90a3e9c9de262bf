"""Compiled passes against the modules that they stand in for."""

import gc
import weakref

import numpy as np
import pytest
import torch

from k3 import checkpoint
from k3.config.compute import Compute
from k3.config.model import LoRAConfig
from k3.infer import target
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.kernels import dispatch
from k3.kernels.matmul import held_copies
from k3.model import Quantization
from k3.model.eagle import Eagle, EagleShape
from k3.model.lora import add_lora
from k3.model.moe import pack_experts

pytestmark = pytest.mark.skipif(dispatch.describe("cpu") != "c++", reason="needs the C++ kernels")

REQUESTS = [Request(list(range(3, end)), 6) for end in (5, 24, 4, 11)]
SAMPLING = Sampling(-1, 0.3)
MOE = {"experts": 6, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32}
MLA = {"heads": 2, "kv_rank": 16, "key_dim": 8, "shared_key_dim": 4, "value_dim": 12}


@pytest.fixture(autouse=True)
def warns_afresh():
    target._warn_once.cache_clear()


def trace(model, compiled, monkeypatch):
    """The completions, all that the draft computed, and all that was recorded."""
    guesses, recorded = [], []
    compute = Compute(max_sequences=3, micro_batch_tokens=12, engine={"compiled": compiled})
    engine = BuiltinEngine(model, compute, 2, record=lambda _, outputs: recorded.append(outputs))
    guess = engine._target.guess

    def noted(*arguments):
        assert bool(engine._target.compiled) == compiled
        guesses.append(torch.cat(results := guess(*arguments), 1))
        return results

    monkeypatch.setattr(engine._target, "guess", noted)
    return engine.generate(REQUESTS, SAMPLING), torch.cat(guesses), torch.cat(recorded)


def check_against_the_modules(model, monkeypatch):
    ours, theirs = (trace(model, compiled, monkeypatch) for compiled in (True, False))
    for a, b in zip(ours[0], theirs[0], strict=True):
        assert a.tokens == b.tokens
        np.testing.assert_allclose(a.log_probs, b.log_probs, atol=1e-4)
        np.testing.assert_array_equal(a.experts, b.experts, strict=True)
    torch.testing.assert_close(ours[1], theirs[1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours[2], theirs[2], atol=1e-4, rtol=1e-2)


@torch.no_grad()
def with_uneven_norms(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return model


def with_draft(model):
    size = model.hidden_size
    model.draft = Eagle(EagleShape(size, model.vocab_size, 96, model.tap_layers, 64))
    table = model.embed_tokens.weight[:288:3]
    model.draft.initialize(torch.arange(0, 288, 3), table, table, 0)
    return with_uneven_norms(model)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"block_size": None, "mla": MLA | {"output_gate": False}},
        {"block_size": 3, "kda": {"heads": 3, "head_dim": 32, "full_rank_gate": False}},
        {"moe": MOE | {"latent": None, "shared": 0, "chosen": 1, "scale": 2.5}},
        {"moe": MOE | {"latent_norm": False, "renormalize": False}, "situ": None},
        {"dense_layers": 4},
    ],
)
def test_a_k3_of_any_shape_computes_what_its_modules_do(tiny, monkeypatch, changes):
    model = with_uneven_norms(tiny(**changes))
    if changes:
        model.mtp.add_fusion()
        model.mtp.fuse.weight.data.normal_(0, 0.1)
    check_against_the_modules(model, monkeypatch)


@pytest.mark.parametrize("packed", [False, True])
def test_so_does_one_with_rounded_experts(tiny, monkeypatch, packed):
    model = tiny()
    model.quantize(Quantization(weights=True, activations=True))
    if packed:
        pack_experts(model)
    check_against_the_modules(model, monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_each_llama_computes_what_transformers_does(published, monkeypatch, architecture, changes):
    model = with_draft(checkpoint.load(published(architecture, **changes)))
    check_against_the_modules(model, monkeypatch)


def test_so_does_one_with_adapters_and_rounded_mlps(published, monkeypatch):
    model = checkpoint.load(published())
    model.quantize(Quantization(weights=True, activations=True))
    add_lora(model, LoRAConfig(rank=2), 0)
    for name, weight in model.named_parameters():
        if "lora_b" in name:
            weight.data.fill_(0.02)
    check_against_the_modules(with_draft(model), monkeypatch)


def test_what_cannot_be_compiled_runs_in_python_and_says_so(tiny, published, caplog):
    adapted, altered = tiny(), checkpoint.load(published())
    add_lora(adapted, LoRAConfig(rank=2), 0)
    altered.layers[0].self_attn.scaling *= 2
    windowed = checkpoint.load(published("mistral", sliding_window=64))
    scaled = checkpoint.load(published())
    scaled.lm_head.scale = 0.25
    causes = {adapted: "AdaptedLinear", altered: "off by", windowed: "sliding", scaled: "its head"}
    for model, cause in causes.items():
        engine = BuiltinEngine(model, Compute(), serving=True)
        engine.generate(REQUESTS[:1], SAMPLING)
        assert engine._target.compiled is None and cause in caplog.text


def test_no_copy_of_a_weight_outlives_the_requests_or_waits_for_the_collector(tiny):
    engine = BuiltinEngine(tiny(), Compute(), 2)
    gc.disable()
    try:
        ticket = engine.submit(REQUESTS[0], SAMPLING)
        engine.step(), engine.step()
        copies = list(map(weakref.ref, held_copies(engine.model.parameters())))
        engine.pause([ticket])
        assert copies and all(copy() is None for copy in copies)
    finally:
        gc.enable()


def test_only_a_server_that_asks_is_in_int8_and_no_batch_or_draft_changes_its_bits(published):
    model = with_draft(checkpoint.load(published(hidden_size=64)))
    model.quantize(Quantization(weights=True))

    def log_probs(draft_tokens=0, serving=True, int8=True, **compute):
        compute = Compute(engine={"serve": {"int8": True}} if int8 else {}, **compute)
        engine = BuiltinEngine(model, compute, draft_tokens, serving=serving)
        done = engine.generate(REQUESTS, Sampling(-1, 0))
        return np.stack([completion.log_probs for completion in done])

    served, exact = log_probs(), log_probs(serving=False)
    np.testing.assert_array_equal(log_probs(int8=False), exact)
    np.testing.assert_array_equal(log_probs(3, max_sequences=1), served)
    assert 1e-4 < np.abs(served - exact)[:, 0].mean() < 0.05
