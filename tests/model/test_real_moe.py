"""A pretrained mixture of experts, whole: 1.3B parameters, of which one copy is held at a time."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.checkpoint.write import copy_companions
from k3.config.compute import Compute
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.kernels.mx import round_mxfp4
from k3.records.batch import Batch, Example
from k3.train import Learner, loading
from k3.train.next_token import NextToken

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "The capital of France is Paris. The capital of Italy is Rome."


def train_and_pack(source, tokens, folder):
    """Returns the loss before the step, and the logits after it."""
    model = loading.stored(source, Compute(), 0, qat=True, lora=LoRAConfig(rank=2, alpha=4))
    assert model.packs and {matrix.role for matrix in model.rounded_matrices} == {"experts"}
    learner = Learner(model, OptimizerConfig(name="adamw", lr=2e-4, warmup=0), 1, Compute())
    loss = learner.step(NextToken(), [Example(tokens)])["loss"]
    assert all(w.any() for name, w in model.changing_state().items() if "lora_b" in name)
    checkpoint.save(model, folder, packed=True)
    copy_companions(source, folder)
    with torch.no_grad():
        return loss, model.lm_head(model(Batch.of([tokens[:-1]])).hidden)


@pytest.mark.real
def test_a_lora_step_under_qat_reaches_plain_transformers(tmp_path):
    source = hub.locate(GRANITE)
    tokens = load_renderer(source).encode(TEXT)
    before, trained = train_and_pack(source, tokens, tmp_path / "packed")
    gc.collect()
    assert torch.nn.functional.cross_entropy(trained, torch.tensor(tokens[1:])) < before < 3
    size = sum(path.stat().st_size for path in (tmp_path / "packed/mxfp4").iterdir())
    assert size < 1.2e9

    checkpoint.export(tmp_path / "packed", out := tmp_path / "export")
    gc.collect()
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        logits = plain(torch.tensor([tokens[:-1]])).logits[0]
    torch.testing.assert_close(logits, trained, atol=2e-3, rtol=0)
    experts = plain.model.layers[-1].block_sparse_moe.experts.down_proj
    assert torch.equal(round_mxfp4(experts), experts)
    assert tokenizer.chat_template
    assert "Paris" in tokenizer.decode(logits.argmax(1))
    for path in out.glob("*.safetensors"):  # pytest keeps its last few folders.
        path.unlink()
