"""What decoding asks of a GPU, on a simulated one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from k3.config.compute import Compute, ParallelConfig
from k3.infer import graphs
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.kernels import dispatch
from k3.model import Quantization
from k3.model.moe import pack_experts
from k3.records.batch import Example

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` is for a GPU")

NEVER = -1
SHAPE = {
    "layers": 2,
    "mtp": False,
    "kda": {"heads": 1, "head_dim": 16},
    "moe": {"experts": 3, "chosen": 1, "shared": 1, "hidden": 32, "latent": 32},
}
"""A layer of KDA with an MLP, and one of MLA with experts."""


@pytest.fixture
def gpu(monkeypatch):
    from k3.kernels import launch
    from tests.infer.simulated_gpu import SimulatedGPU, cuda_device_guard

    monkeypatch.delenv("K3_KERNELS", raising=False)
    monkeypatch.setattr(dispatch, "_site", "auto")
    monkeypatch.setattr(dispatch, "_chosen", {False: "triton"})
    with cuda_device_guard(), SimulatedGPU(monkeypatch) as simulated:
        yield simulated
    for cached in (launch._tiles, launch._copied, launch._single_tokens, graphs._side_stream):
        cached.cache_clear()


def on_gpu(model, precision="fp32", serving=False, **engine):
    compute = Compute(device="cuda:0", precision=precision, engine=engine)
    return BuiltinEngine(model.to("cuda:0"), compute, serving=serving)


def counted(gpu, engine):
    gpu.counts.clear()
    engine.step()
    return dict(gpu.counts)


@pytest.mark.parametrize("experts", ["plain", "rounded", "packed"])
def test_a_pass_waits_once_and_casts_no_weight(tiny, gpu, experts):
    model = tiny(**SHAPE)
    model.quantize(Quantization(*[experts != "plain"] * 2))
    if experts == "packed":
        pack_experts(model)
    engine = on_gpu(model, "bf16", cuda_graphs=False)
    engine.submit(Request([1], 9), Sampling(NEVER))
    first, later = counted(gpu, engine), counted(gpu, engine)
    assert later["syncs"] == 1 and "blocking uploads" not in later
    assert later["launches"] <= 100
    smallest_matrix = model.layers[0].self_attn.q_proj.weight.numel()
    assert later["cast"] < smallest_matrix < first["cast"]


def test_a_captured_pass_is_one_launch_and_gives_the_trainers_scores(tiny, gpu):
    engine = on_gpu(tiny(**SHAPE), "bf16", serving=True)
    ticket = engine.submit(Request([1, 2], 9), Sampling(NEVER, top_p=0.9, alternatives=2))
    ranked = [counted(gpu, engine) for _ in range(4)][-1]
    assert ranked["syncs"] == 1 and "blocking uploads" not in ranked
    (done,) = engine.pause([ticket])
    (exact,) = BuiltinEngine(tiny(**SHAPE), Compute()).score([Example([1, 2, *done.tokens])])
    assert 0 < np.abs(done.log_probs - exact[1:]).max() < 0.05

    # A server keeps its graphs between requests.
    engine.submit(Request([3], 9), Sampling(NEVER))
    engine.step()
    counts = counted(gpu, engine)
    # The graph; then gathering the hidden states, their cast, the head, its cast and the sampling.
    assert (counts["launches"], counts["syncs"], counts["uploads"]) == (6, 1, 6)
    assert not {"blocking uploads", "captures"} & counts.keys()


def test_graphs_write_the_cpus_tokens_as_rows_end_the_cache_moves_and_weights_change(tiny, gpu):
    def play(engine):
        sampling, done = Sampling(NEVER), {}
        for seed, limit in enumerate((2, 7, 7, 7)):
            engine.submit(Request([seed, 9][: 1 + seed % 2], limit, seed=seed), sampling)
        for step in range(7):
            if step == 4:
                engine._target.cache.reserve(np.array([2]), np.array([500]))
            done |= engine.step()
        for seed in (1, 2):
            engine.load_weights(tiny(seed, **SHAPE).state_dict())
            done |= {-seed: engine.generate([Request([5], 3)], sampling)[0]}
        return done

    models = [tiny(**SHAPE), tiny(**SHAPE)]
    for model in models:
        model.quantize(Quantization(weights=True))
    got, expected = play(on_gpu(models[0])), play(BuiltinEngine(models[1], Compute()))
    assert gpu.counts["captures"] == 4
    for ticket, completion in expected.items():
        assert got[ticket].tokens == completion.tokens
        np.testing.assert_allclose(got[ticket].log_probs, completion.log_probs, atol=1e-5)
        np.testing.assert_array_equal(got[ticket].experts, completion.experts)


def test_a_model_that_cannot_be_captured_is_named_with_its_cause(tiny, gpu, caplog):
    mla = tiny().config.mla.model_dump() | {"rope_base": 1e4}
    assert not graphs.capturable(tiny(**SHAPE, mla=mla).to("cuda:0"))
    model = tiny(**SHAPE).to("cuda:0")
    assert graphs.capturable(model)
    model.mesh = replace(model.mesh, config=ParallelConfig(expert=2))
    assert not graphs.capturable(model)
    assert "model.mla.rope_base is set" in caplog.text


def test_the_prefix_cache_and_prefill_are_sized_from_the_device(tiny, gpu):
    def sizes(engine):
        scheduler = engine._scheduler
        return scheduler.prefixes.near.limit / 2**20, scheduler.budget, scheduler.long_budget

    assert sizes(BuiltinEngine(tiny(), Compute(), serving=True)) == (256, 256, 16)
    assert sizes(on_gpu(tiny(), serving=True)) == (10240, 8448, 528)
    chosen = {"prefix_cache_mb": 3, "serve": {"prefill_tokens": 9, "long_prefill_tokens": 2}}
    assert sizes(on_gpu(tiny(), serving=True, **chosen)) == (3, 9, 2)
