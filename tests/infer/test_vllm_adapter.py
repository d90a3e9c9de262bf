"""What the adapter asks of vLLM, and makes of its answers, with a stand-in for its engine.

test_vllm_source.py holds the names that the stand-in has against vLLM's own, and
test_vllm_on_cpu.py runs the real one.
"""

import shutil
import sys
from collections import ChainMap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file, save_file
from transformers import AutoModelForCausalLM

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint.description import read_description
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer import vllm as adapter
from k3.infer import vllm_instance
from k3.infer.engine import Request, Sampling
from k3.infer.site import open_engine, open_served
from k3.model import Quantization, eagle

SITE = Compute(engine={"name": "vllm"})
MODULES = "engine.arg_utils v1.engine.llm_engine sampling_params inputs.engine multimodal.inputs"
VISION = {"layers": 1, "width": 16, "heads": 2, "qkv_width": 16, "hidden": 16, "positions": (2, 2)}


@pytest.fixture
def vllm(monkeypatch):
    """Every module is this one object, `llm` is the engine, and `started` has its arguments."""
    module = MagicMock(EngineArgs=SimpleNamespace, SamplingParams=SimpleNamespace, started=[])
    module.LLMEngine.from_engine_args = lambda given: module.started.append(given) or module.llm
    for name in (*MODULES.split(), "utils.network_utils"):
        monkeypatch.setitem(sys.modules, f"vllm.{name}", module)
    monkeypatch.setattr(adapter, "_require_vllm", lambda *_: None)
    return module


def reply(vllm, engine, sampling):
    """The parameters that vLLM gets, and the completion made of its tokens 7 and 2."""
    ticket = engine.submit(Request([5, 6], 4), sampling)
    parameters = vllm.llm.add_request.call_args.args[2]
    scores = [{7: SimpleNamespace(logprob=-0.5)}, {2: SimpleNamespace(logprob=-2.0)}]
    delta = SimpleNamespace(token_ids=[7, 2], finish_reason="stop", routed_experts=None)
    delta.logprobs = None if parameters.logprobs is None else scores
    output = SimpleNamespace(
        request_id=vllm.llm.add_request.call_args.args[0], outputs=[delta], num_cached_tokens=0
    )
    vllm.llm.step.return_value = [output]
    return parameters, engine.step()[ticket]


def test_a_published_model_stops_at_each_of_its_stop_ids(vllm, published):
    engine = open_served(published(), SITE)
    parameters, completion = reply(vllm, engine, Sampling(load_renderer(published()).stop_ids))
    assert vllm.started[0].model == str(published())
    assert (parameters.stop_token_ids, parameters.ignore_eos) == ([0, 2], True)
    assert (completion.tokens, completion.log_probs.tolist()) == ([7, 2], [-0.5, -2])


@pytest.mark.parametrize("limit", [{"top_p": 0.9}, {"top_k": 2}], ids=str)
def test_alternatives_that_truncation_may_hide_are_refused(vllm, published, limit):
    engine = open_served(published(), SITE)
    with pytest.raises(UserError, match="top_p or top_k"):
        engine.submit(Request([5], 1), Sampling(2, alternatives=3, **limit))
    unscored = reply(vllm, engine, Sampling(2, needs_log_probs=False, **limit))[1]
    assert unscored.tokens == [7, 2] and np.isnan(unscored.log_probs).all()
    greedy = reply(vllm, engine, Sampling(2, 0, alternatives=3, **limit))[1]
    assert greedy.log_probs.tolist() == [-0.5, -2]


def test_vllm_is_woken_once_and_before_it_is_used(vllm, published):
    model = checkpoint.load(published())
    engine = adapter.VLLMEngine(model, SITE)
    uses = {
        (): engine.wake,
        ("collective_rpc",) * 3: lambda: engine.load_weights(model.state_dict()),
        ("add_request",): lambda: engine.submit(Request([5], 1), Sampling(2)),
    }
    for after, use in uses.items():
        vllm.llm.reset_mock()
        for action in (engine.wake, engine.sleep, engine.sleep, use):
            action()
        calls = [call[0] for call in vllm.llm.method_calls if not call[0].startswith("reset")]
        assert calls == ["sleep", "wake_up", *after]


def received(vllm):
    """The tensors of each update, in their buckets, by the call that began it."""
    updates = {}
    for call in vllm.llm.collective_rpc.call_args_list:
        if call.args[0].startswith("start"):
            updates[call.args[0]] = buckets = []
        elif call.args[0] == "update_weights":
            buckets.append(load(call.kwargs["args"][0]["stored"]))
    return updates


def test_k3_reaches_vllm_in_buckets_as_its_release_would(vllm, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_instance, "BUCKET_BYTES", 2**16)
    model = tiny(vision=VISION, vocab_size=512)
    model.mtp.add_fusion()
    model.quantize(Quantization(weights=True))
    checkpoint.save(model, tmp_path, packed=True)
    release = {n: t for file in tmp_path.glob("*.safetensors") for n, t in load_file(file).items()}
    engine = adapter.VLLMEngine(model, SITE, draft_tokens=3)

    folder, updates = Path(vllm.started[0].model), received(vllm)
    assert vllm.started[0].load_format == "dummy" and not list(folder.rglob("*.safetensors"))
    assert read_description(folder).packed and read_description(folder).model == engine.config
    assert len(updates["start_weight_update"]) > 4
    mtp = {name: tensor for name, tensor in release.items() if ".layers.4." in name}
    for start, expected in {
        "start_weight_update": release,
        "start_draft_weight_update": mtp,
    }.items():
        assert all(
            sum(t.nbytes for t in bucket.values()) <= 2**16 or len(bucket) == 1
            for bucket in updates[start]
        )
        torch.testing.assert_close(dict(ChainMap(*updates[start])), expected, rtol=0, atol=0)


def test_vllm_starts_once_for_each_shape_and_quantisation(vllm, tiny):
    models = [tiny(0), tiny(1, layers=6), tiny(2), tiny(3), tiny(4)]
    for model in models[3:]:
        model.quantize(Quantization(weights=True))
    with adapter.reusing_engines():
        for model in models * 2:
            open_engine(model, SITE).close()
        assert (len(vllm.started), vllm.llm.engine_core.shutdown.call_count) == (3, 0)
    assert vllm.llm.engine_core.shutdown.call_count == 3


def test_a_packed_model_reaches_vllm_rounded_and_with_its_draft(vllm, published, tmp_path):
    model = checkpoint.load(published())
    checkpoint.save(model, tmp_path, packed=True)
    draft = eagle.Eagle(eagle.EagleShape(32, 384, 384, model.tap_layers, 2048))
    draft.initialize(torch.arange(384), *[model.embed_tokens.weight] * 2, seed=0)
    draft.save(tmp_path)
    engine, tokens = open_served(tmp_path, SITE), torch.tensor([[5, 6, 7]])
    folder, draft = Path(vllm.started[0].model), vllm.started[0].speculative_config
    assert (draft["method"], draft["num_speculative_tokens"]) == ("eagle3", 7)
    save_file(*received(vllm)["start_weight_update"], folder / "model.safetensors")
    assert checkpoint.load(folder).draft
    theirs = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    torch.testing.assert_close(theirs, engine.model.logits(tokens), atol=1e-4, rtol=0)
    assert not torch.allclose(theirs, model.logits(tokens), atol=1e-2)


def test_a_folder_of_pickles_never_reaches_vllm(vllm, published, tmp_path):
    shutil.copy(published() / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(UserError, match="pickles are never read"):
        adapter.VLLMEngine(tmp_path, SITE)
    assert not vllm.started
