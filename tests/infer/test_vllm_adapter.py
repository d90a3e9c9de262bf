"""What the adapter asks of vLLM, and makes of its answers, with a stand-in for its engine.

test_vllm_source.py holds the names that the stand-in has against vLLM's own.
"""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer import vllm as adapter
from k3.infer.engine import Request, Sampling
from k3.infer.site import open_served
from k3.model import eagle

SITE = Compute(engine={"name": "vllm"})
MODULES = "engine.arg_utils v1.engine.llm_engine sampling_params inputs.engine multimodal.inputs"


@pytest.fixture
def vllm(monkeypatch):
    """Every module is this one object, and `llm` is the engine."""
    module = MagicMock(EngineArgs=MagicMock(side_effect=SimpleNamespace))
    module.SamplingParams, module.llm = SimpleNamespace, module.LLMEngine.from_engine_args()
    for name in MODULES.split():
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
    output = SimpleNamespace(request_id=str(ticket), outputs=[delta], num_cached_tokens=0)
    vllm.llm.step.return_value = [output]
    return parameters, engine.step()[ticket]


def test_a_published_model_stops_at_each_of_its_stop_ids(vllm, published):
    engine = open_served(published(), SITE)
    parameters, completion = reply(vllm, engine, Sampling(load_renderer(published()).stop_ids))
    assert vllm.EngineArgs.call_args.kwargs["model"] == str(published())
    assert (parameters.stop_token_ids, parameters.ignore_eos) == ([0, 2], True)
    assert (completion.tokens, completion.log_probs.tolist()) == ([7, 2], [-0.5, -2])


@pytest.mark.parametrize("limit", [{"top_p": 0.9}, {"top_k": 5}], ids=str)
def test_a_truncated_distribution_is_never_reported_as_the_whole(vllm, published, limit):
    engine = open_served(published(), SITE)
    with pytest.raises(UserError, match="top_p or top_k"):
        engine.submit(Request([5], 1), Sampling(2, **limit))
    unscored = reply(vllm, engine, Sampling(2, needs_log_probs=False, **limit))[1]
    assert unscored.tokens == [7, 2] and np.isnan(unscored.log_probs).all()
    assert reply(vllm, engine, Sampling(2, 0, **limit))[1].log_probs.tolist() == [-0.5, -2]


def test_vllm_is_woken_once_and_before_it_is_used(vllm, published):
    model = checkpoint.load(published())
    engine = adapter.VLLMEngine(model, SITE)
    uses = {
        (): engine.wake,
        ("collective_rpc",): lambda: engine.load_weights(model.state_dict()),
        ("add_request",): lambda: engine.submit(Request([5], 1), Sampling(2)),
    }
    for after, use in uses.items():
        vllm.llm.reset_mock()
        for action in (engine.wake, engine.sleep, engine.sleep, use):
            action()
        calls = [call[0] for call in vllm.llm.method_calls if not call[0].startswith("reset")]
        assert calls == ["sleep", "wake_up", *after]


def test_a_packed_model_reaches_vllm_rounded_and_with_its_draft(vllm, published, tmp_path):
    model = checkpoint.load(published())
    checkpoint.save(model, tmp_path, packed=True)
    draft = eagle.Eagle(eagle.EagleShape(32, 384, 384, model.tap_layers, 2048))
    draft.initialize(torch.arange(384), *[model.embed_tokens.weight] * 2, seed=0)
    draft.save(tmp_path)
    engine, tokens = open_served(tmp_path, SITE), torch.tensor([[5, 6, 7]])
    arguments = vllm.EngineArgs.call_args.kwargs
    assert arguments["speculative_config"] == {"method": "eagle3", "num_speculative_tokens": 7}
    assert checkpoint.load(arguments["model"]).draft
    theirs = AutoModelForCausalLM.from_pretrained(arguments["model"])(tokens).logits
    torch.testing.assert_close(theirs, engine.model.logits(tokens), atol=1e-4, rtol=0)
    assert not torch.allclose(theirs, model.logits(tokens), atol=1e-2)
