"""Published architectures at a tiny size, against `transformers` on each sequence alone."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from k3 import checkpoint
from k3.config.compute import Compute, ParallelConfig
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.model import Quantization
from k3.model.lora import add_lora, merge_lora
from k3.records.batch import Batch, Example
from k3.train import Learner, loading
from k3.train.next_token import NextToken
from k3.train.passes import run_passes
from tests.published import RUN_APART, VOCABULARY

WEIGHTS_ONLY = Quantization(weights=True)
LORA = LoRAConfig(rank=4, alpha=8)
TOKENS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


def groups(seed=0):
    """Two prompts with one opening, each with replies of which one starts another."""
    draw = functools.partial(np.random.default_rng(seed).integers, 0, VOCABULARY)
    opening, examples = draw(3).tolist(), []
    for length in (6, 1):
        prompt, reply = opening + draw(length).tolist(), draw(8).tolist()
        for own in (reply, reply[:3], draw(1).tolist(), draw(7).tolist()):
            weights = np.array([0] * (len(prompt) - 1) + [1] * len(own), np.float32)
            examples.append(Example(prompt + own, weights))
    return examples


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def test_logits_and_gradients_equal_those_of_separate_sequences(published, architecture):
    ours, theirs = checkpoint.load(published(architecture)), plain(published(architecture))
    assert ours.packs == (architecture not in RUN_APART)
    examples = groups()
    batch = Batch.pack(examples)
    wanted = torch.cat([theirs(torch.tensor([e.tokens[:-1]])).logits[0] for e in examples])
    losses = F.cross_entropy(wanted, batch.targets, reduction="none")
    (losses * batch.weights).sum().backward()
    with ours.frozen():
        output = ours(batch)
        torch.testing.assert_close(ours.lm_head(output.hidden), wanted, atol=1e-4, rtol=1e-4)
        scores = ours.head_log_probs(output.hidden, batch.targets)
    torch.testing.assert_close(scores, -losses, atol=1e-4, rtol=1e-4)
    assert {tap.shape for tap in output.taps} == {output.hidden.shape}

    run_passes(ours, NextToken(), examples, Compute(micro_batch_tokens=60))
    for name, weight in theirs.named_parameters():
        gradient = ours.module.get_parameter(name).grad
        assert (gradient - weight.grad).norm() <= 1e-3 * weight.grad.norm() + 1e-4, name


def test_a_prompt_reaches_the_layers_once_and_never_the_head(published):
    model, examples = checkpoint.load(published()), groups()
    rows, logits = [], []
    model.layers[0].register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    model.lm_head.projection.register_forward_hook(lambda _, __, y: logits.append(y.numel()))
    model(Batch.pack(examples))
    prefixes = {tuple(e.tokens[:end]) for e in examples for end in range(1, len(e.tokens))}
    # Four replies end within another's positions, and each keeps its last for itself.
    assert rows == [len(prefixes) + 4]
    assert logits == [0]


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_the_module_still_generates_from_padded_rows(published, kind):
    mask = torch.ones_like(TOKENS).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
    ours, theirs = (
        module.generate(TOKENS, attention_mask=mask, max_new_tokens=5, do_sample=False)
        for module in (checkpoint.load(published(kind)).module, plain(published(kind)))
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "lfm2"])
def test_lora_under_qat_exports_the_model_that_was_trained(published, kind, tmp_path):
    model = loading.stored(published(kind), Compute(), 0, qat=True, lora=LORA)
    learner = Learner(model, OptimizerConfig(lr=0.02), 4, Compute())
    losses = [learner.step(NextToken(), groups())["loss"] for _ in range(4)]
    assert losses[-1] < losses[0] - 0.3
    assert all("lora_" in name for name in model.changing_state())
    with torch.no_grad():
        trained = model.logits(TOKENS)
    for packed in (False, True):
        checkpoint.save(model, tmp_path / "saved", packed=packed)
        loaded = checkpoint.load(tmp_path / "saved")
        assert loaded.precision == WEIGHTS_ONLY
        torch.testing.assert_close(loaded.logits(TOKENS), trained, atol=1e-4, rtol=1e-4)
        checkpoint.export(tmp_path / "saved", tmp_path / f"export-{packed}")
        exported = plain(tmp_path / f"export-{packed}")
        torch.testing.assert_close(exported(TOKENS).logits, trained, atol=1e-4, rtol=1e-4)
        assert exported.generation_config.eos_token_id == [2, 0]
        for matrix in model.rounded_matrices:
            assert torch.equal(exported.get_parameter(matrix.name), matrix.value())


@pytest.mark.parametrize(
    ("kind", "rounded", "adapted"),
    [
        ("llama", {"gate_proj", "up_proj", "down_proj"}, 7 * 2),
        ("gpt2", {"c_fc", "c_proj"}, 4 * 2),
        ("granitemoe", {"experts"}, 6 * 2),
        ("deepseek_v3", {"experts"}, 8 + 10),
    ],
)
def test_roles_leave_out_routers_embeddings_and_the_head(published, kind, rounded, adapted):
    model = checkpoint.load(published(kind))
    assert {matrix.name.split(".")[-2] for matrix in model.rounded_matrices} == rounded
    add_lora(model, LORA, 0)
    assert len(model.changing_state()) == 2 * adapted


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_every_adapter_counts_and_merging_changes_no_logit(published, kind):
    """Mamba reads some of its weights without calling their modules."""
    model = checkpoint.load(published(kind))
    add_lora(model, LORA, 0)
    for name, weight in model.changing_state().items():
        if "lora_b" in name:
            weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    adapted = model.logits(TOKENS)
    adapted.square().sum().backward()
    assert all(weight.grad.any() for weight in model.changing_state().values())
    merge_lora(model)
    torch.testing.assert_close(model.logits(TOKENS), adapted, atol=1e-4, rtol=1e-4)
    assert not any("lora_" in name for name in model.state_dict())


def test_adamw_steps_equal_torch_on_the_plain_model(published):
    config = OptimizerConfig(name="adamw", lr=1e-3, final_lr=1, weight_decay=0, epsilon=1e-4)
    ours, theirs = checkpoint.load(published()), plain(published())
    learner = Learner(ours, config, 2, Compute())
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-3, (0.9, 0.95), 1e-4, 0)
    for step in range(2):
        examples = [replace(example, weights=None) for example in groups(step)]
        learner.step(NextToken(), examples)
        logits = torch.cat([theirs(torch.tensor([e.tokens[:-1]])).logits[0] for e in examples])
        F.cross_entropy(logits, Batch.pack(examples).targets).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), config.clip)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.module.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "lora"), [("adamw", None), ("muon", None), ("adamw", LORA)])
def test_a_resumed_learner_with_recomputation_goes_on_bit_for_bit(published, tmp_path, name, lora):
    def learner(recompute):
        compute = Compute(parallel=ParallelConfig(recompute=recompute))
        model = loading.stored(published("granitemoe"), compute, 0, qat=True, lora=lora)
        return Learner(model, OptimizerConfig(name=name, lr=0.01), 2, compute)

    unbroken, resumed = learner(False), learner(True)
    unbroken.step(NextToken(), groups(0))
    unbroken.save(tmp_path)
    resumed.restore(tmp_path)
    for each in (unbroken, resumed):
        each.step(NextToken(), groups(1))
    ours, theirs = resumed.model.state_dict(), unbroken.model.state_dict()
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_rounded_activations_change_the_logits_until_they_are_switched_off(published):
    model = checkpoint.load(published())
    exact = model.logits(TOKENS)
    model.quantize(Quantization(activations=True))
    assert 1e-3 < (model.logits(TOKENS) - exact).norm() / exact.norm() < 0.1
    model.quantize(Quantization())
    assert torch.equal(model.logits(TOKENS), exact)


def test_a_sequence_past_the_learned_positions_is_refused(published):
    model = checkpoint.load(published("gpt2", max_position_embeddings=16))
    with pytest.raises(UserError, match="17 tokens, and the model takes 16"):
        model(Batch.of([[5] * 17]))
