"""A tiny published model through real stages, as a user would run them."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import k3
from k3.cli.main import main
from k3.pipeline import runner

SHORT = """
tasks:
  support: {prompts: prompts.jsonl, rewards: ["my_rewards:polite"], max_tokens: 8}
rl: {steps: 2, problems: 4, samples: 4}
evaluate: {text_tokens: 128}
"""
FILES = """
sft: {files: [{path: chats.jsonl, held_out: 0.1}], optimizer: {lr: 1e-2}}
evaluate: {text_tokens: 128}
"""
TWO_DOMAINS = """
tasks:
  sums: {envs: [{name: arithmetic}], max_tokens: 64}
  support: {prompts: prompts.jsonl, rewards: ["my_rewards:polite"], max_tokens: 8}
sft: {steps: 2, conversations: {sums: 2}, validation_problems: 2}
rl: {steps: 2, problems: 2, samples: 4, validation_problems: 2, optimizer: {lr: 1e-2}}
distill: {steps: 2, problems: 2, validation_problems: 2, qat: true, top_k: 8}
quantize: true
draft: {steps: 2, episodes: 4, batch_episodes: 2, unroll: 2}
evaluate:
  problems: 4
  draft_problems: 2
  text_tokens: 128
  controls: {average: true, more_sft: {sums: 2}}
"""


def worked(outcomes):
    return [name for name, outcome in outcomes.items() if not outcome.cached]


def weights(outcome):
    return AutoModelForCausalLM.from_pretrained(outcome.path).state_dict()


def assert_same_bits(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def test_the_short_recipe_learns_its_reward_and_is_keyed_by_it(project, published, capsys):
    project.write(SHORT, published())
    sets = ("rl.steps=12", "rl.optimizer.lr=1e-2")
    done = project.run(*sets)
    assert worked(done) == ["base", "rl-support", "evaluate", "release"]
    assert "rl-support vs base" in capsys.readouterr().out
    assert done["rl-support"].metrics["log_prob_gap"] < 1e-3
    assert_same_bits(done["release"], done["rl-support"])

    from my_rewards import polite

    questions = [f"Where is my bill {number}?" for number in range(8)]
    replies = (k3.load(name).generate(questions, max_tokens=8) for name in ("base", "release"))
    before, after = (sum(polite(own)) / 8 for own in replies)
    assert after > before + 0.2

    rewards = project.folder / "my_rewards.py"
    rewards.write_text(rewards.read_text() + "# A note.\ndef unused(): ...\n")
    assert worked(project.run(*sets)) == []
    rewards.write_text(rewards.read_text().replace("thank", "please"))
    capsys.readouterr()
    main(["plan", str(project.recipe), *(f"--set={line}" for line in sets), "--json"])
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert [stage["name"] for stage in stages if stage["cached"]] == ["base"]


def test_dpo_alone_learns_to_prefer_the_chosen_reply(project, published):
    project.write("dpo: {pairs: pairs.json, steps: 4, optimizer: {lr: 1e-2}}", published())
    done = project.run("evaluate.text_tokens=128")
    assert worked(done) == ["base", "dpo", "evaluate", "release"]
    assert done["dpo"].metrics["validation_loss"] < 0.6  # It starts at log 2.


def test_sft_on_files_alone_teaches_their_reply(project, published):
    project.write(FILES, published())
    done = project.run("sft.epochs=8")
    assert worked(done) == ["base", "sft", "evaluate", "release"]
    assert done["sft"].metrics["validation_loss"] < 1
    assert k3.load("sft").generate("Where is my bill?") == "thank you"

    # A folder wins over the stage of its name.
    Path("sft").symlink_to(published())
    assert k3.load("sft").generate("Where is my bill?", max_tokens=4) != "thank you"


def test_two_domains_are_distilled_packed_drafted_and_set_beside_controls(
    project, published, capsys
):
    project.write(TWO_DOMAINS, published())
    done = project.run()
    assert worked(done) == [
        *("base", "sft", "rl-sums", "rl-support", "distill", "average", "more-sft-sums"),
        *("quantize", "draft", "evaluate", "release"),
    ]
    assert done["distill"].parents == ["sft", "rl-sums", "rl-support"]
    assert done["quantize"].parents == ["distill"]
    first, second, mean = (weights(done[name]) for name in ("rl-sums", "rl-support", "average"))
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})
    scores = done["evaluate"].metrics
    success = {stage: scores[f"{stage}/sums_greedy_success"] for stage in ("rl", "more-sft-sums")}
    assert (
        scores["rl/sums_greedy_lead_over_more_sft_sums"] == success["rl"] - success["more-sft-sums"]
    )
    rewards = [scores[f"{stage}/support_greedy_reward"] for stage in ("distill", "average")]
    assert scores["distill/support_greedy_lead_over_average"] == pytest.approx(
        rewards[0] - rewards[1]
    )

    def chat(*options):
        capsys.readouterr()
        main(["chat", "release", "--prompt", "Where is my bill?", "--max-tokens", "12", *options])
        return capsys.readouterr().out

    assert chat().strip() and chat() == chat("--no-draft")


NOTEBOOK = """
import sys, k3
LETTER = "e"
def count(completions, **columns):
    return [text.count(LETTER) for text in completions]
def worked():
    support = {"prompts": "project/prompts.jsonl", "rewards": [count], "max_tokens": 8}
    rl = {"steps": 1, "problems": 2, "samples": 4, "validation_problems": 2}
    run = k3.run({"base": sys.argv[1], "tasks": {"support": support}, "rl": rl}, until="rl-support")
    assert (run.stages["rl-support"].path / "config.json").is_file()
    assert "reward" in run.stages["rl-support"].metrics
    return [name for name, stage in run.stages.items() if not stage.cached]
assert worked() == ["base", "rl-support"]
assert worked() == []
LETTER = "a"
assert worked() == ["rl-support"]
assert len(k3.load("rl-support").generate(["Hello", "there"], max_tokens=4)) == 2
"""


def test_a_notebook_s_reward_is_keyed_by_what_it_uses(project, published):
    done = subprocess.run(
        [sys.executable, "-c", NOTEBOOK, published()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_raising_steps_goes_on_to_the_weights_of_one_longer_run(project, published, capsys):
    project.write(SHORT, published())
    sets = ("rl.optimizer.lr=1e-2", "rl.validation_problems=2")
    project.run(*sets, until="rl-support")
    longer = project.run(*sets, "rl.steps=4", until="rl-support")["rl-support"]
    assert "goes on from the finished 2 steps" in capsys.readouterr().err
    files = project.store.get(longer.address).files

    project.store.volume.remove("rl-support")
    project.run(*sets, "rl.steps=4", until="rl-support")
    assert "goes on" not in capsys.readouterr().err
    assert project.store.get(longer.address).files == files


def test_raising_steps_under_a_cosine_says_why_it_starts_again(project, published, capsys):
    project.write(FILES, published())
    project.run("sft.steps=1", until="sft")
    project.run("sft.steps=2", until="sft")
    message = "starts again, and does not go on from the finished 1 steps: its learning rate's"
    assert message in capsys.readouterr().err


@pytest.fixture
def after_step_2(monkeypatch):
    """A list of things that happen, once, when a training stage has made two steps."""
    update, events = runner.Progress.update, []

    def noted(progress, step, steps, metrics):
        update(progress, step, steps, metrics)
        while step == 2 and events:
            events.pop()()

    monkeypatch.setattr(runner.Progress, "update", noted)
    return events


EVERY_STEP = {"compute": {"checkpoint_seconds": 1e-6}}


def test_a_file_that_is_edited_in_mid_stage_leaves_nothing_cached(
    project, published, after_step_2, capsys
):
    project.write(FILES, published())
    chats = project.folder / "chats.jsonl"
    original = chats.read_text()
    after_step_2.append(lambda: chats.write_text(original.replace("thank you", "go away")))
    with pytest.raises(SystemExit, match="2"):
        project.run("sft.steps=3", until="sft")
    assert f"{chats} changed while the run was under way" in capsys.readouterr().err
    chats.write_text(original)
    assert worked(project.run("sft.steps=3", until="sft")) == ["sft"]


def test_ctrl_c_says_what_was_saved_and_the_same_command_resumes(
    project, published, after_step_2, capsys, monkeypatch, mlflow_uri
):
    monkeypatch.setenv("K3_SITE", json.dumps({"mlflow": mlflow_uri} | EVERY_STEP))
    project.write(FILES, published())
    after_step_2.append(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        project.run("sft.steps=4", until="sft")
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "k3: interrupted",
        "sft was stopped. Saved: its checkpoint after step 1 and the finished stages (base). "
        "The same command resumes sft from there.",
    ]
    resumed = project.run("sft.steps=4", until="sft")["sft"]
    assert "resuming from a checkpoint" in capsys.readouterr().err
    files = project.store.get(resumed.address).files
    project.store.volume.remove("sft")
    assert project.store.get(project.run("sft.steps=4", until="sft")["sft"].address).files == files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHORT + "sft: {steps: 1, conversations: {support: 1}}", "gives no demonstrations"),
        (SHORT.replace("polite", "rude"), "cannot import my_rewards:rude"),
        (FILES + "dpo: {pairs: chats.jsonl}", "chats.jsonl"),
        (FILES.replace("chats.jsonl", '"chats\\e[2J.jsonl"'), r"chats\x1b[2J.jsonl"),
    ],
    ids=["demonstrations", "reward", "pairs", "control characters"],
)
def test_a_mistake_is_one_line_before_any_stage(project, published, capsys, text, message):
    project.write(text, published())
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        project.run()
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and project.store.volume.names("") == []
