"""The stages on a published model, from recipes as short as users write them."""

import importlib
import json
import math
from random import Random

import pytest
import torch
from stage_bench import Bench, Killed

from k3 import checkpoint
from k3.chat import load_renderer
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.envs import Work
from k3.model import Quantization
from k3.pipeline.graph import stages
from k3.rl.judges import score
from k3.rl.reward_model import RewardModel

TEXT = "What is the weather in the north today? The answer is short. Please write a reply."


def vowels(completions, **_):
    return [100.0 * sum(map(text.count, "aeiou")) - 50 for text in completions]


def on_even(completions, number, **_):
    return [None if n % 2 else 1.0 for n in number]


def flat(completions, **_):
    return [3.0] * len(completions)


@pytest.fixture
def run(published, tmp_path):
    def run_stage(name, recipe, parents=(), folder="first", **job):
        stage = stages(load_recipe(json.dumps({"base": str(published())} | recipe)))[name]
        bench = Bench(tmp_path / folder, **{"model": published(), **dict(parents)})
        module = importlib.import_module(f"k3.pipeline.stages.{stage.module}")
        bench.metrics = module.run(bench.job(**job), stage.settings)
        return bench

    return run_stage


@pytest.fixture
def save(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


@pytest.fixture
def domain(save):
    file = save("prompts.jsonl", ({"prompt": f"Hello {n}", "number": n} for n in range(40)))

    def rewarding(*names):
        return {"prompts": file, "rewards": [f"{__name__}:{n}" for n in names], "max_tokens": 4}

    return rewarding


def divergence(folder, teacher, rounded=False):
    """KL(teacher ‖ model) on ordinary text."""
    tokens = torch.tensor([load_renderer(teacher).encode(TEXT)])
    model = checkpoint.load(folder)
    if rounded:
        model.quantize(Quantization(weights=True))
    with torch.no_grad():
        ours, theirs = (
            m.logits(tokens)[0].log_softmax(-1) for m in (model, checkpoint.load(teacher))
        )
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_rl_raises_rewards_of_any_value_and_logs_each_function(run, domain, lora):
    rl = {"steps": 24, "problems": 4, "lora": lora, "optimizer": {"lr": 3e-2 if lora else 1e-2}}
    bench = run("rl-talk", {"tasks": {"talk": domain("vowels", "on_even")}, "rl": rl})
    first, last = bench.curve[1], bench.metrics
    assert last["validation_reward"] > bench.curve[0]["validation_reward"] + 100
    assert last["rewards/vowels"] > first["rewards/vowels"] + 100 and first["rewards/on_even"] == 1
    assert first["log_prob_gap"] < 1e-3 and "over_budget" not in last
    assert bench.shown[-1].startswith("[reward ") and "Hello" in bench.shown[-1]
    shown = bench.attached["transcripts/step-00024.txt"]
    assert "\nuser:\n    Hello" in shown and "\nassistant:" in shown and "effort" not in shown


def test_a_kl_term_holds_the_policy_near_its_start(run, domain):
    def drift(kl):
        policy = {"algorithm": "grpo", "kl": kl}
        rl = {"steps": 16, "problems": 4, "policy": policy, "optimizer": {"lr": 1e-3}}
        recipe = {"tasks": {"talk": domain("vowels")}, "rl": rl | {"validation_problems": 0}}
        return run("rl-talk", recipe, folder=str(kl)).metrics["kl_from_start"]

    assert drift(5) < 0.5 * drift(0)


def test_groups_without_signal_are_skipped_and_warned_of(run, domain, published):
    bench = run("rl-talk", {"tasks": {"talk": domain("flat")}, "rl": {"steps": 2, "problems": 2}})
    assert bench.metrics["trained_tokens"] == 0 == divergence(bench.out, published())
    assert any("100% of the groups have no signal" in text for text in bench.warnings)


def conversations(save, count, name="chats.jsonl"):
    return save(name, ({"prompt": f"{name} {n}", "response": "thank you"} for n in range(count)))


def test_sft_on_files_alone_takes_epochs_and_has_a_validation_loss(run, save):
    files = [{"path": conversations(save, n, f"{n}.jsonl")} for n in (9, 25)]
    bench = run("sft", {"sft": {"files": files, "epochs": 3, "optimizer": {"lr": 1e-2}}})
    trained = 34 - bench.metrics["conversations_held_out"]
    assert bench.metrics["steps"] == math.ceil(3 * trained / 16)
    assert bench.metrics["validation_loss"] < 0.5 * bench.curve[0]["validation_loss"]


def test_replay_keeps_sft_from_moving_the_model_on_ordinary_text(run, save, published):
    sft = {"files": [{"path": conversations(save, 8)}], "steps": 20, "optimizer": {"lr": 3e-3}}
    written = {"passages": 128, "per_step": 32, "context": 32, "weight": 10}
    given = written | {"text": save("text.jsonl", [{"text": TEXT}])}
    plain, *held = (
        divergence(run("sft", {"sft": sft | {"replay": replay}}, folder=str(n)).out, published())
        for n, replay in enumerate((None, written, given))
    )
    assert max(held) < 0.5 * plain


def test_qat_in_distill_alone_comes_closer_to_the_teacher_than_rounding_does(
    run, domain, published
):
    distill = {"qat": True, "top_k": 400, "steps": 25, "problems": 32, "optimizer": {"lr": 1e-3}}
    recipe = {"tasks": {"talk": domain("flat")}, "rl": {}, "distill": distill}
    graph = stages(load_recipe(json.dumps({"base": str(published())} | recipe)))
    assert graph["rl-talk"].settings.qat is None
    bench = run("distill", recipe, {"rl-talk": published()})
    assert checkpoint.load(bench.out).precision == Quantization(weights=True)
    assert bench.metrics["kl"] < 0.7 * bench.curve[1]["kl"]
    assert bench.metrics["log_prob_gap"] < 1e-3


def test_sft_specialists_and_a_rounded_student_follow_each_other(run, domain, save):
    on_policy = {"steps": 2, "problems": 2, "validation_problems": 2, "optimizer": {"lr": 1e-3}}
    recipe = {
        "tasks": {"first": domain("vowels"), "second": domain("vowels")},
        "sft": {"files": [{"path": conversations(save, 8)}], "steps": 2, "lora": {"rank": 2}},
        "rl": on_policy,
        "distill": on_policy | {"qat": True, "replay": {"passages": 4, "context": 8}},
    }
    parents = {"model": run("sft", recipe, folder="sft").out}
    teachers = {name: run(name, recipe, parents, name).out for name in ("rl-first", "rl-second")}
    student = run("distill", recipe, parents | teachers, "distill")
    assert checkpoint.load(student.out).precision == Quantization(weights=True)
    assert student.metrics["log_prob_gap"] < 1e-3 < student.metrics["replay_kl"]
    assert {"first/validation_success", "second/episode_kl"} <= student.metrics.keys()


def test_mopd_takes_each_domain_from_its_own_specialist(run, domain, published):
    tasks = {"same": domain("flat"), "other": domain("flat")}
    recipe = {"tasks": tasks, "rl": {}, "distill": {"steps": 1, "validation_problems": 2}}
    metrics = run(
        "distill", recipe, {"rl-same": published(), "rl-other": published(seed=1)}
    ).metrics
    assert abs(metrics["same/episode_kl"]) < 1e-3 and metrics["other/episode_kl"] > 1


@pytest.fixture
def pairs(save):
    words = ["thank you", "Hello there", "how are you"]
    rows = (
        {"prompt": f"{n}", "chosen": f"{Random(n).choice(words)}.", "rejected": f"{n}?"}
        for n in range(40)
    )
    return save("pairs.jsonl", rows)


def test_dpo_learns_the_preference_and_keeps_its_reference_when_it_resumes(run, pairs):
    recipe = {"dpo": {"pairs": pairs, "steps": 8, "lora": {"rank": 4}, "optimizer": {"lr": 1e-2}}}
    whole = run("dpo", recipe)
    assert whole.curve[0]["validation_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert whole.metrics["validation_loss"] < 0.6 and whole.metrics["validation_accuracy"] == 1
    with pytest.raises(Killed):
        run("dpo", recipe, folder="broken", dies_at=4)
    assert run("dpo", recipe, folder="broken").curve[8] == whole.curve[8]


def test_a_reward_model_scores_by_a_token_that_no_conversation_holds(published, pairs, tmp_path):
    from k3.config.rl import RewardModelConfig
    from k3.pipeline.stages import reward_model

    # As in many published tokenizers, the token that pads is also the one that ends a turn.
    start = published(seed=3)
    template = (start / "chat_template.jinja").read_text().replace("im_start", "endoftext")
    bench = Bench(tmp_path, model=published(template=template))
    config = RewardModelConfig(pairs=pairs, steps=10, batch_pairs=8, optimizer={"lr": 1e-2})
    assert reward_model.run(bench.job(), config)["held_out_accuracy"] == 1
    judge = RewardModel.load(bench.out, Compute())
    assert judge.token != judge.chat.tokenizer.pad
    bad, good = score(judge, [Work("77", "77?"), Work("77", "thank you.")])
    assert bad < 0.5 < good
