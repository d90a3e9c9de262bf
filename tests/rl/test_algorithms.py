"""Each algorithm against TRL's own trainer, on the same model, replies and rewards."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config.compute import Compute
from k3.config.rl import DistillConfig, DPOConfig, PolicyConfig
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.records.batch import Batch, Segment, Trajectory
from k3.rl.advantages import group_advantages, group_examples
from k3.rl.loss import PolicyLoss
from k3.rl.preferences import DPO, Pairs, flat, replies
from k3.train.passes import run_passes

GROUP, MAX_TOKENS = 4, 12
REWARDS = [1.0, 0.0, 0.25, 1.0, -3.0, 7.5, 0.0, 2.0]
PROMPTS = [[5, 6, 7]] * GROUP + [[8, 9, 10, 11, 12]] * GROUP
REPLIES = [Random(n).choices(range(3, 300), k=n) for n in (3, 9, 5, 3, 12, 1, 7, 4)]
REPLIES[3] = REPLIES[0]
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False}

GRPO = {"loss_type": "grpo"}
CASES = {
    "grpo": ({"algorithm": "grpo"}, GRPO),
    "dr-grpo": ({"algorithm": "dr-grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        {"algorithm": "gspo"},
        GRPO | {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"algorithm": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "rloo": ({"algorithm": "rloo"}, {}),
    "kl": ({"algorithm": "grpo", "kl": 0.3}, GRPO | {"beta": 0.3}),
    "entropy": (
        {"algorithm": "gspo", "ratio_low": 0.8, "ratio_high": 1.2, "entropy": 0.2},
        GRPO | {"importance_sampling_level": "sequence", "entropy_coef": 0.2},
    ),
}


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def ours(model, objective, examples, micro_batch_tokens):
    model.zero_grad()
    sums = run_passes(
        model, objective, examples, Compute(micro_batch_tokens=micro_batch_tokens)
    ).sums
    count = sums.pop("count")
    return {name: float(total / count) for name, total in sums.items()}, gradients(model) / count


def trl_loss(folder, tmp_path, options, drift):
    """With old and reference log-probabilities that lie `drift` from the model's own."""
    import transformers
    import trl
    from datasets import Dataset

    kind = "GRPO" if options else "RLOO"
    settings = {"beta": 0.0, "temperature": 0.8, "max_completion_length": MAX_TOKENS} | options
    sizes = {"num_generations": GROUP, "per_device_train_batch_size": len(REWARDS)}
    trainer = getattr(trl, f"{kind}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        reward_funcs=lambda **_: REWARDS,
        args=getattr(trl, f"{kind}Config")(str(tmp_path), **QUIET, **sizes, **settings),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 2}),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer._tokenize_prompts = lambda prompts: (PROMPTS, None, {})
    trainer._generate_single_turn = lambda *_: (REPLIES, None, None) if options else REPLIES
    inputs = trainer._generate_and_score_completions([{"prompt": "a"}] * len(REWARDS))
    ids, mask = (
        torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    own = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, MAX_TOKENS)[0]
    old, reference = own.detach() + drift
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    inputs["old_logps"] = (old * inputs["completion_mask"]).sum(1)
    loss = trainer._compute_loss(trainer.model, inputs)
    loss.backward()
    return float(loss.detach()), gradients(trainer.model), old, reference


def examples_of(policy, old, reference):
    trajectories = []
    for prompt, reply, log_probs in zip(PROMPTS, REPLIES, old, strict=True):
        trajectories.append(Trajectory([segment := Segment()]))
        segment.add_given(prompt)
        segment.add_sampled(reply, log_probs[: len(reply)].tolist(), 0)
    examples = []
    for group in (slice(GROUP), slice(GROUP, None)):
        examples += group_examples(trajectories[group], group_advantages(REWARDS[group], policy))
    by_reply = {
        (*prompt, *reply): np.pad(row[: len(reply)].numpy(), (len(prompt) - 1, 0))
        for prompt, reply, row in zip(PROMPTS, REPLIES, reference, strict=True)
    }
    return [replace(e, reference_log_probs=by_reply[tuple(e.tokens)]) for e in examples]


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_equal_trls_in_micro_batches_of_any_size(published, tmp_path, case):
    folder, (keys, options) = published(), CASES[case]
    spread = {"cispo": 1.5, "rloo": 0.15}.get(case, 0.4)
    drift = spread * torch.randn(2, 8, MAX_TOKENS, generator=torch.Generator().manual_seed(0))
    drift[:, 3] = drift[:, 0]
    loss, gradient, old, reference = trl_loss(folder, tmp_path, options, drift)

    model, policy = checkpoint.load(folder), PolicyConfig(temperature=0.8, **keys)
    examples = examples_of(policy, old, reference)
    assert len(examples) == 7
    for tokens in (1024, 20):
        means, own = ours(model, PolicyLoss.over(examples, policy, MAX_TOKENS), examples, tokens)
        assert 0 < means["clipped"] < 1
        assert means["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-5)
        assert (own - gradient).norm() < 1e-4 * gradient.norm()


@pytest.mark.parametrize("loss", ["sigmoid", "hinge", "ipo"])
def test_dpo_equals_trls_from_the_same_file(published, tmp_path, loss):
    import transformers
    import trl
    from datasets import Dataset

    def turn(role, text):
        return {"role": role, "content": text}

    earlier = [turn("user", "Hello"), turn("assistant", "Hello there")]
    rows = [
        {
            "prompt": [*earlier[: 2 * (n % 2)], turn("user", f"What is the sum of {n}?")],
            "chosen": [turn("assistant", f"The answer is {n}.")],
            "rejected": [turn("assistant", "thank you " * (n + 1) + "today")],
        }
        for n in range(4)
    ]
    Dataset.from_list(rows).to_json(tmp_path / "pairs.jsonl")
    # TRL also trains the line break after the stop token, which no model samples.
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}"
    )
    template += (
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    folder, start = (published(seed=seed, template=template) for seed in (0, 1))
    models = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, start))
    args = trl.DPOConfig(str(tmp_path), loss_type=[loss], beta=0.3, **QUIET)
    trainer = trl.DPOTrainer(*models, args=args, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    expected = trainer.compute_loss(
        trainer.model, trainer.data_collator(list(trainer.train_dataset))
    )
    expected.backward()

    file = str(tmp_path / "pairs.jsonl")
    config = DPOConfig(pairs=file, loss=loss, beta=0.3, held_out=0, optimizer={"lr": 1})
    model, chat = checkpoint.load(folder), load_renderer(folder)
    examples = flat(Pairs.read(config, model, lambda *side: replies(chat, *side)).train)
    scores = BuiltinEngine(checkpoint.load(start), Compute()).score(examples)
    examples = [replace(e, reference_log_probs=s) for e, s in zip(examples, scores, strict=True)]
    logged = trainer._metrics["train"]
    for tokens in (1024, 20):
        means, own = ours(model, DPO(config), examples, tokens)
        assert means["loss"] == pytest.approx(float(expected.detach()), rel=1e-4)
        assert means["margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)
        assert means["accuracy"] == logged["rewards/accuracies"][0]
        assert (own - gradients(trainer.model)).norm() < 1e-4 * own.norm()


def gspo(tokens):
    ratio = (tokens.sequence_sum(tokens.log_probs - tokens.old_log_probs) / tokens.lengths).exp()
    return -torch.minimum(ratio * tokens.advantages, ratio.clamp(0.8, 1.2) * tokens.advantages)


def ranks(rewards):
    return np.argsort(np.argsort(rewards)) - (len(rewards) - 1) / 2


def one_number(values):
    return 1.0


def test_a_users_own_loss_gives_what_the_built_in_one_does(tiny):
    old = -6 + torch.randn(8, MAX_TOKENS, generator=torch.Generator().manual_seed(0))
    own = PolicyConfig(algorithm="grpo", loss=f"{__name__}:gspo")
    built_in = PolicyConfig(algorithm="grpo", ratio="sequence")
    model, examples = tiny(), examples_of(own, old, old)
    (first, a), (second, b) = (
        ours(model, PolicyLoss.over(examples, policy, MAX_TOKENS), examples, 20)
        for policy in (own, built_in)
    )
    assert first["loss"] == pytest.approx(second["loss"]) and a.any()
    torch.testing.assert_close(a, b)
    with pytest.raises(UserError, match=r"one_number must return a tensor.*it returned 1\.0"):
        PolicyLoss(PolicyConfig(loss=f"{__name__}:one_number"))(model, Batch.pack(examples))


def test_a_users_own_advantages_are_taken_and_checked():
    policy = PolicyConfig(advantage=f"{__name__}:ranks")
    assert group_advantages([5, -9, 100], policy) == [0, -1, 1]
    with pytest.raises(UserError, match="a finite number for each reward"):
        group_advantages([1, 0], PolicyConfig(advantage=f"{__name__}:one_number"))


def test_a_key_overrides_its_preset_and_an_idle_one_is_refused():
    resolved = PolicyConfig(algorithm="dapo", scale="none").resolved
    assert (resolved.scale, resolved.ratio_high) == ("none", 1.28)
    with pytest.raises(ValueError, match="takes the place of scale"):
        PolicyConfig(advantage="a:b", scale="std")
    with pytest.raises(ValueError, match=r"policy\.kl would have no effect"):
        DistillConfig(steps=1, problems=1, top_k=8, policy={"kl": 1}, optimizer={"lr": 1})
