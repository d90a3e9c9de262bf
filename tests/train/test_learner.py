from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.model import Quantization
from k3.model.balance import QuantileBalancer
from k3.model.prefixes import SharedPrefixes
from k3.records.batch import Batch, Example
from k3.train import Auxiliary, Learner
from k3.train.acceptance import Acceptance
from k3.train.batching import pack_by_prompt
from k3.train.next_token import NextToken
from k3.train.passes import run_passes


def examples(lengths=(40, 3, 25, 2, 31)):
    rng = np.random.default_rng(0)
    return [Example(rng.integers(64, size=n), rng.random(n - 1, np.float32)) for n in lengths]


def learner_of(model, **compute):
    # The threshold is low enough for QK-clip to act.
    config = OptimizerConfig(lr=3e-3, qk_clip=0.5)
    return Learner(model, config, 30, Compute(**compute), QuantileBalancer())


def step(learner):
    metrics = learner.step(NextToken(0.3), examples())
    assert (
        metrics.pop("tokens_per_second") > 0 and metrics.pop("mfu") == metrics.pop("peak_share") > 0
    )
    return metrics


def assert_same_weights(a, b):
    for name, tensor in a.items():
        assert (tensor - b[name]).abs().max() < 1e-4, name


def test_gradient_accumulation_equals_one_large_batch(tiny, kernels):
    whole, pieces = learner_of(tiny()), learner_of(tiny(), micro_batch_tokens=30)
    for _ in range(2):
        expected = step(whole)
        assert step(pieces) == pytest.approx(expected, rel=1e-4)
    assert expected["largest_logit"] > 0.5
    assert_same_weights(pieces.model.state_dict(), whole.model.state_dict())


def test_a_restored_learner_goes_on_bit_for_bit(tiny, tmp_path):
    unbroken, resumed = learner_of(tiny()), learner_of(tiny(seed=1))
    step(unbroken)
    unbroken.save(tmp_path)
    resumed.restore(tmp_path)
    assert step(resumed) == step(unbroken)
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qat_learns_and_keeps_fp32_master_weights(tiny, kernels, precision):
    learner = learner_of(tiny(), precision=precision)
    learner.model.quantize(Quantization(weights=True, activations=True))
    before = learner.model.layers[1].block_sparse_moe.experts.w1.weight.clone()
    losses = [learner.step(NextToken(0.3), examples([20, 9]))["loss"] for _ in range(15)]
    assert losses[-1] < 0.85 * losses[0]
    assert {p.dtype for p in learner.model.parameters()} == {torch.float32}
    assert (learner.model.layers[1].block_sparse_moe.experts.w1.weight - before).abs().max() > 1e-3


def test_the_mtp_layer_predicts_the_token_after_next_within_each_document(tiny):
    model, docs = tiny(), [Example(e.tokens) for e in examples([9, 2, 6])]
    expected = 0
    for doc in docs[::2]:
        tokens = torch.tensor(doc.tokens)
        batch = Batch.of([doc.tokens[:-2]])
        inputs = model(batch).taps[-1], model.embed_tokens(tokens[1:-1])
        hidden, _, _ = model.mtp.predict(*inputs, batch.cu_seqlens)
        expected += F.cross_entropy(model.lm_head(hidden), tokens[2:], reduction="sum")
    torch.testing.assert_close(NextToken(0.3)(model, Batch.pack(docs)).sums["mtp_loss"], expected)


def test_the_acceptance_loss_is_the_log_of_one_less_total_variation(tiny):
    model, batch = tiny(), Batch.pack([Example(examples([12])[0].tokens)])
    target = model(batch)
    hidden, _, _ = model.mtp.predict(
        target.taps[-1], model.embed_tokens(batch.targets), batch.cu_seqlens
    )
    p, q = model.lm_head(target.hidden[1:]).softmax(-1), model.lm_head(hidden[:-1]).softmax(-1)
    expected = -(1 - (p - q).abs().sum(-1) / 2).log().sum()
    torch.testing.assert_close(Acceptance(1)(model, batch).total, expected)
    assert Acceptance(3)(model, batch).count == 10 + 9 + 8


@pytest.mark.parametrize("batch", [[], [Example([1, 2, 3], np.zeros(2, np.float32))]])
def test_a_step_with_nothing_to_learn_changes_no_weight(tiny, batch):
    learner = learner_of(tiny())
    learner.step(NextToken(), batch)
    torch.testing.assert_close(learner.model.state_dict(), tiny().state_dict(), atol=0, rtol=0)


def test_divergence_stops_with_a_message(tiny):
    learner = learner_of(tiny())
    learner.model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match="step 1: the gradient is nan"):
        learner.step(NextToken(), examples())


def test_an_auxiliary_term_adds_its_weighted_mean_to_the_gradient(tiny):
    main, other = Example([3, 1, 4, 1, 5, 9, 2]), Example([2, 7, 1, 8])
    # 6 and 3 targets: half the other's mean is the same as a weight of 1 on each of its tokens.
    ours, both = (Learner(tiny(), OptimizerConfig(lr=0.01), 1, Compute()) for _ in range(2))
    metrics = ours.step(NextToken(), [main], Auxiliary("other", NextToken(), [other], 0.5))
    together = both.step(NextToken(), [main, other])
    assert 6 * metrics["grad_norm"] == pytest.approx(9 * together["grad_norm"], rel=1e-4)
    assert 6 * metrics["loss"] + 3 * metrics["other"] == pytest.approx(9 * together["loss"])


@pytest.mark.parametrize("rope_base", [None, 100.0])
def test_sharing_prompts_gives_k3_the_gradients_of_separate_sequences(tiny, kernels, rope_base):
    draw = np.random.default_rng(0).integers
    prompts = [[7, 8, *draw(0, 64, length)] for length in (9, 2)]
    examples = [Example([*prompt, *draw(0, 64, n)]) for prompt in prompts for n in (1, 6, 3)]
    mla = tiny().config.mla.model_dump() | {"rope_base": rope_base}
    gradients, rows = [], []
    for share in (False, True):
        model = tiny(mla=mla, mtp=False)
        model.norm.register_forward_hook(lambda _, __, y: rows.append(len(y)))
        run_passes(model, NextToken(), examples, Compute(), share_prefixes=share)
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    assert rows == [2 * (1 + 6 + 3) + 3 * (10 + 3), 11 + 2 + 2 * (5 + 2)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_micro_batches_count_a_groups_prompt_once_and_keep_the_group_whole():
    rng = np.random.default_rng(0)
    for _ in range(50):
        groups = [
            [
                Example([*prompt, *rng.integers(3, size=n)], np.repeat([0.0, 1.0], [39, n]))
                for n in rng.integers(1, 12, size=rng.integers(1, 9))
            ]
            for prompt in rng.integers(64, size=(5, 40))
        ]
        flat, limit = [e for group in groups for e in group], int(rng.integers(50, 300))

        def computed(own):
            shared = SharedPrefixes.of(replace(batch := Batch.pack(own), share_prefixes=True))
            return len(shared.owned if shared else batch.tokens)

        batches = pack_by_prompt(flat, limit)
        assert [id(e) for batch in batches for e in batch] == list(map(id, flat))
        assert max(map(computed, batches)) <= limit
        for group in groups:
            holding = [batch for batch in batches if set(map(id, batch)) & set(map(id, group))]
            assert (len(holding) == 1) == (computed(group) <= limit)
