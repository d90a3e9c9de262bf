from dataclasses import replace

import numpy as np
import pytest
import torch

from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model import Quantization
from k3.records.batch import Batch, Segment, Trajectory
from k3.rl.advantages import against_teacher, group_advantages, group_examples
from k3.rl.budgets import budgeted_rewards, over_budget
from k3.rl.distillation import SoftTargets, Teacher
from k3.rl.loss import PolicyLoss
from k3.train import Learner


def sample(model, count=4, temperature=1.0, seed=0, length=12):
    engine, trajectories = BuiltinEngine(model, Compute()), []
    for c in engine.generate([Request([1, 2, 3], length)] * count, Sampling(-1, temperature, seed)):
        segment = Segment(experts=c.experts)
        segment.add_given([1, 2, 3])
        segment.add_sampled(c.tokens, c.log_probs.tolist(), c.version)
        trajectories.append(Trajectory([segment]))
    return trajectories


def examples_of(trajectories):
    return [example for t in trajectories for example in t.examples()]


def against_group(group, rewards):
    return group_examples(group, group_advantages(rewards, PolicyConfig()))


def batch_of(trajectories, advantage=1.0):
    batch = Batch.pack(examples_of(trajectories))
    return replace(batch, advantages=batch.weights * advantage)


def gap(model, batch, **config):
    loss = PolicyLoss(PolicyConfig(**config))(model, batch)
    return float(loss.sums["log_prob_gap"] / loss.count)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("qat", [False, True])
def test_the_samplers_log_probabilities_equal_the_trainers(tiny, kernels, temperature, qat):
    model = tiny()
    model.quantize(Quantization(qat, qat))
    batch = batch_of(sample(model, temperature=temperature))
    assert gap(model, batch, temperature=temperature) < 1e-5
    assert gap(model, batch, temperature=2 * temperature) > 0.05


def test_replay_gives_the_samplers_experts(tiny):
    model = tiny()
    batch = batch_of(sample(model))
    for layer in model.layers[1:]:
        layer.block_sparse_moe.gate.e_score_correction_bias.neg_()
    assert torch.equal(model(batch).experts, batch.experts)
    assert gap(model, batch) < 1e-5
    assert gap(model, batch, replay_experts=False) > 0.01


@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize(("ratio", "kept"), [(0.4, 0), (0.6, 1), (1.9, 1), (2.1, 0)])
def test_a_ratio_out_of_range_is_masked_whatever_the_advantage(tiny, advantage, ratio, kept):
    model = tiny()
    batch = batch_of(sample(model), advantage)
    stale = replace(batch, log_probs=batch.log_probs - np.log(ratio))
    loss = PolicyLoss(PolicyConfig(regularizer=0.1))(model, stale)
    expected = kept * ratio * advantage - 0.1 * np.log(ratio) ** 2
    assert float(loss.total.detach() / loss.count) == pytest.approx(-expected, abs=1e-4)


def test_each_baseline_is_the_mean_of_its_own_group(tiny):
    a, b, c = sample(tiny(), 3)
    pair, four = against_group([a, b], [1, 0]), against_group([a, b, a, c], [1, -1, 1, 0])
    assert [e.advantages[-1] for e in pair] == [0.5, -0.5]
    assert [(e.advantages[-1], e.weights[-1]) for e in four] == [(0.75, 2), (-1.25, 1), (-0.25, 1)]
    assert not four[0].weights[:2].any()
    assert group_advantages([0.1] * 3, PolicyConfig()) == [0, 0, 0]


def test_a_response_over_budget_scores_below_every_other():
    over = over_budget([10, 11], 5, 2.0)
    assert budgeted_rewards([1, 1], over) == [1, -1]
    assert budgeted_rewards([-7, 100], over) == [-7, -8]


def test_a_teachers_reward_is_the_clipped_log_ratio(tiny):
    student, teacher = tiny(), tiny(seed=1)
    (t,) = sample(student, 1)
    (example,) = against_teacher(t.examples(), BuiltinEngine(teacher, Compute()), 1.0, 0.5)
    tokens = torch.tensor([t.tokens])
    ours, theirs = (m.logits(tokens)[0, 2:-1].log_softmax(-1) for m in (student, teacher))
    expected = (theirs - ours)[range(12), t.tokens[3:]].detach()
    assert expected.abs().max() > 0.5
    np.testing.assert_allclose(example.advantages[2:], expected.clamp(-0.5, 0.5), atol=1e-5)


def test_a_stale_token_is_rewarded_against_the_student_of_today(tiny):
    examples, teacher = examples_of(sample(tiny(), 1)), BuiltinEngine(tiny(seed=1), Compute())
    examples = [replace(example, experts=None) for example in examples]
    (caught_up,) = against_teacher(examples, teacher, 1.0, 5.0, student=teacher)
    assert not caught_up.advantages.any()
    assert np.array_equal(caught_up.log_probs, examples[0].log_probs)


def test_reinforcement_learning_raises_the_reward(tiny):
    model, rewards = tiny(vocab_size=8), []
    learner = Learner(model, OptimizerConfig(lr=1e-2), 20, Compute())
    for step in range(20):
        group = sample(model, 32, seed=step, length=3)
        rewards.append([t.tokens.count(5) / 3 for t in group])
        learner.step(PolicyLoss(PolicyConfig()), against_group(group, rewards[-1]))
    assert np.mean(rewards[:2]) < 0.3
    assert np.mean(rewards[-2:]) > 0.7


def test_distillation_moves_the_student_to_its_teacher(tiny):
    student, teacher = tiny(vocab_size=8), BuiltinEngine(tiny(1, vocab_size=8), Compute())
    learner, divergences = Learner(student, OptimizerConfig(lr=3e-3), 25, Compute()), []
    for step in range(25):
        played = examples_of(sample(student, 64, seed=step, length=2))
        examples = against_teacher(played, teacher, 1.0, 5.0)
        divergences.append(-np.mean([e.advantages.sum() for e in examples]))
        learner.step(PolicyLoss(PolicyConfig()), examples)
    assert np.mean(divergences[-5:]) < 0.3 * divergences[0]


@pytest.mark.parametrize("top_k", [5, 1000])
def test_soft_targets_are_the_kl_divergence_or_with_few_tokens_a_lower_bound(tiny, top_k):
    student, teacher = tiny(), tiny(seed=1)
    played = sample(student, 3)
    labelled = Teacher(teacher, Compute(micro_batch_tokens=16)).label(examples_of(played), top_k)
    loss = SoftTargets(0.5, cross_entropy=1)(student, Batch.pack(labelled))
    tokens = torch.tensor([t.tokens for t in played])
    ours, theirs = (m.logits(tokens)[:, 2:-1].log_softmax(-1) for m in (student, teacher))
    kl = torch.nn.functional.kl_div(ours, theirs.detach(), reduction="sum", log_target=True)
    entropy = -ours.gather(2, tokens[:, 3:, None]).sum()
    torch.testing.assert_close(loss.sums["next_token_loss"], entropy)
    if top_k == 5:
        assert 0 < loss.sums["kl"] < 0.9 * kl
        return
    torch.testing.assert_close(loss.total, 0.5 * kl + entropy)
    weight = student.embed_tokens.weight
    own, expected = (torch.autograd.grad(x, weight)[0] for x in (loss.total, 0.5 * kl + entropy))
    assert (own - expected).norm() < 1e-4 * expected.norm()
