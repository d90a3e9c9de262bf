"""The stages and the command, on a very small model that has learnt the chat format."""

import json
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import permutations
from random import Random
from statistics import fmean

import pytest
import torch
from stage_bench import Bench, Killed
from toy_engine import tally

from k3 import checkpoint
from k3.chat import ChatFormat
from k3.cli.benchmarks.rollouts import TASK
from k3.cli.main import main
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import DistillConfig, JudgeConfig, RewardModelConfig, RLSettings, RolloutsConfig
from k3.config.tasks import DomainConfig, TasksConfig
from k3.data.read.conversations import read_conversations
from k3.envs import InfrastructureError, Task, Work
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.pipeline.graph import DistillSettings, SpecialistSettings, stages
from k3.pipeline.stages import distill, reward_model, specialist
from k3.pipeline.stages.demonstrations import specimens
from k3.rl.budgets import Budgeted, write_budgets
from k3.rl.episode import RolloutScheduler
from k3.rl.hosts import open_hosts
from k3.rl.judges import open_judge, score
from k3.rl.partial import PromptSource, Rollouts
from k3.rl.rollout import Assignment, Player

OPTIMIZER = OptimizerConfig(lr=1e-3, momentum=0.5, final_lr=1, weight_decay=0)
ESSAYS = Task("agent", DomainConfig(envs=[{"name": "toy_envs:Essay"}], max_tokens=32))


def specialise(bench, job, task=TASK, steps=4, finish=0.5, judge=None, problems=None, **keys):
    pool = [Budgeted(problem, 1000, 1) for problem in problems or task.distinct("train", 64)]
    write_budgets(bench.folder, {"agent": pool}, TasksConfig({"agent": task.config}))
    bench.parents["budgets"] = bench.folder
    keys = {"problems": 6, "samples": 4, "validation_problems": 0} | keys
    config = RLSettings(rollouts={"finish": finish}, optimizer=OPTIMIZER, **keys)
    own = {"domain": "agent", "effort": "max", "task": task.config, "budget": 1.0, "steps": steps}
    return specialist.run(job, SpecialistSettings(**own, config=config, qat={}, judge=judge))


def distil(bench, job, **keys):
    config = DistillConfig(
        steps=4, problems=4, rollouts={"finish": 0.5}, optimizer=OPTIMIZER, **keys
    )
    teachers = [
        {"stage": "teacher", "domain": "agent", "effort": e, "problems": 4} for e in ("low", "max")
    ]
    tasks = {"agent": TASK.config}
    return distill.run(job, DistillSettings(config=config, teachers=teachers, tasks=tasks, qat={}))


@pytest.mark.parametrize("stage", [specialise, distil])
def test_a_killed_stage_resumes_its_paused_episodes_and_ends_as_an_unbroken_one(
    sft, tmp_path, stage
):
    parents = {"model": sft, "teacher": sft}
    stage = partial(stage, validation_problems=2, validate_every=2)
    unbroken, broken = Bench(tmp_path / "a", **parents), Bench(tmp_path / "b", **parents)
    stage(unbroken, unbroken.job())
    with pytest.raises(Killed):
        stage(broken, broken.job(dies_at=3))
    stage(broken, broken.job())
    assert broken.curve == unbroken.curve
    assert broken.curve[2]["paused"] > 0 and broken.curve[3]["staleness"] > 0
    before, ours, theirs = (
        checkpoint.load(folder).state_dict()
        for folder in (sft, broken.folder / "out", unbroken.folder / "out")
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert not torch.equal(ours["lm_head.weight"], before["lm_head.weight"])


def test_a_synchronous_step_is_on_policy_and_reports_its_diagnostics(sft, tmp_path):
    bench = Bench(tmp_path, model=sft)
    metrics = specialise(bench, bench.job(), steps=2, finish=1)
    assert bench.curve[1]["kl_from_start"] == 0 < metrics["kl_from_start"]
    assert (metrics["staleness"], metrics["paused"], metrics["masked"]) == (0, 0, 0)
    assert metrics["log_prob_gap"] < 1e-3 < metrics["entropy"]
    assert {"reward", "length", "over_budget", "Quiz/groups_without_signal"} < set(metrics)
    assert min(metrics[f"{part}_seconds"] for part in ("sampling", "grading", "training")) > 0
    assert "=== Quiz, effort max" in bench.attached["transcripts/step-00002.txt"]


def test_a_stage_whose_episodes_all_fail_stops(sft, tmp_path):
    bench, broken = Bench(tmp_path, model=sft), tally(mood="broken at the start")
    with pytest.raises(InfrastructureError, match="3 steps failed: the sandbox is down"):
        specialise(bench, bench.job(), broken.task, problems=[broken.problem])


def test_the_engine_samples_the_same_tokens_across_pauses(sft):
    model, chat = checkpoint.load(sft), ChatFormat.load(sft)
    problems = [p for p in TASK.distinct("train", 64) if len(p.content["digits"]) < 5]
    workload = PromptSource(lambda number: Assignment(TASK, problems[number], "max"), 8, 2, seed=0)

    def played(finish, rounds):
        with open_hosts(None) as hosts:
            scheduler = RolloutScheduler(BuiltinEngine(model, Compute()), chat, hosts, 1.0, 3)
            rollouts = Rollouts(scheduler, workload, RolloutsConfig(finish=finish))
            groups = [group for index in range(rounds) for group in rollouts.collect(index)]
        return [
            e.trajectory for g in sorted(groups, key=lambda g: g.number)[:8] for e in g.episodes
        ]

    whole, paused = played(1, 1), played(0.3, 6)
    assert [t.tokens for t in paused] == [t.tokens for t in whole]
    assert max(max(t.segments[0].versions) for t in paused) > 0


def test_a_groups_prompt_and_its_earlier_turns_are_read_once(sft, fed):
    model = checkpoint.load(sft)
    problem = next(p for p in TASK.distinct("train", 64) if len(p.content["digits"]) == 3)
    player = Player(BuiltinEngine(model, Compute()), ChatFormat.load(sft))
    played = player.play([Assignment(TASK, problem, "max")] * 8, 0)
    prompt = played[0].sampled.index(True)
    assert max(len(t.parsed) for t in played) == 3
    assert prompt < sum(fed) <= sum(len(t.tokens) - 1 for t in played) - 7 * prompt


def test_models_are_compared_on_prompts_where_no_problem_has_a_demonstration(sft):
    chat, problems = ChatFormat.load(sft), TASK.distinct("dev", 3)
    examples = specimens(chat, problems, Random(0), Compute().sandbox)
    assert [e.tokens for e in examples] == [chat.render(p.start()[1]).tokens for p in problems]


def high_digits(tmp_path):
    rows = [
        {"prompt": f"{task}", "chosen": f"{max(pair)}", "rejected": f"{min(pair)}"}
        for task in range(40)
        for pair in Random(task).sample(list(permutations(range(10), 2)), 8)
    ]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pairs = str(tmp_path / "pairs.jsonl")
    return RewardModelConfig(pairs=pairs, steps=40, batch_pairs=16, optimizer={"lr": 5e-3})


def mean_digit(folder):
    player = Player(BuiltinEngine(checkpoint.load(folder), Compute()), ChatFormat.load(folder))
    played = player.episodes([Assignment(ESSAYS, p, "max") for p in ESSAYS.distinct("dev", 128)], 0)
    return fmean(int(e.work.text) if e.work and e.work.text.isdecimal() else 0 for e in played)


def test_a_reward_model_learns_the_preference_and_teaches_it(sft, tmp_path):
    config = JudgeConfig(reward_model=high_digits(tmp_path))
    trainer = Bench(tmp_path / "judge", model=sft)
    metrics = reward_model.run(trainer.job(), config.reward_model)
    assert metrics["held_out_accuracy"] > 0.85 and metrics["held_out_pairs"] > 8
    judge = open_judge(config, Compute(), trainer.folder / "out")
    low, high = score(judge, [Work("3", "0"), Work("3", "9")])
    assert low < 0.3 and high > 0.7

    bench = Bench(tmp_path / "rl", model=sft, judge=trainer.folder / "out")
    specialise(bench, bench.job(), ESSAYS, steps=16, finish=1, judge=config)
    assert mean_digit(bench.folder / "out") > mean_digit(sft) + 1.5


def test_a_conversation_among_the_pairs_is_refused_by_its_place(sft, tmp_path):
    config = high_digits(tmp_path)
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "1", "response": "2"}\n')
    with pytest.raises(UserError, match=r"pairs\.jsonl.*1.*needs `chosen` and `rejected`"):
        reward_model.run(Bench(tmp_path, model=sft).job(), config)


class HighDigits(BaseHTTPRequestHandler):
    def do_POST(self):
        system, user = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        outputs = json.loads(user["content"])["outputs"]
        scores = {name: [int(t) if t in set("0123456789") else 0] for name, t in outputs.items()}
        label = re.search(r"VERDICT-\w+", system["content"])[0]
        content = f"{label} {json.dumps({'rubric': ['high'], 'scores': scores})}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

    def log_message(self, *arguments):
        pass


def test_a_generative_judge_behind_an_endpoint_teaches_its_taste(sft, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HighDigits) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = {"model": "judge", "url": f"http://127.0.0.1:{server.server_port}/v1"}
        bench = Bench(tmp_path, model=sft)
        config = JudgeConfig(generative=model | {"concurrency": 2}, opponents=1)
        try:
            specialise(bench, bench.job(), ESSAYS, steps=16, finish=1, judge=config)
        finally:
            server.shutdown()
    assert mean_digit(tmp_path / "out") > mean_digit(sft) + 1.5


def test_the_reward_model_is_a_stage_only_where_the_recipe_chooses_it(tmp_path):
    assert "reward-model" not in stages(load_recipe("smoke", []))
    chosen = f"judge={{reward_model: {high_digits(tmp_path).model_dump_json()}}}"
    graph = stages(load_recipe("smoke", [chosen]))
    assert graph["reward-model"].parents == {"model": "sft"}
    assert graph["rl-agent-low"].parents["judge"] == "reward-model"


def test_k3_sample_writes_verified_episodes_that_sft_can_read(sft, tmp_path, capsys):
    envs = f"envs=[{{name: '{TASK.config.envs[0].name}'}}]"
    sets = [f"--set=tasks.{domain}.{envs}" for domain in ("general", "agent", "coding")]
    out = tmp_path / "kept.jsonl"
    command = ["sample", str(sft), str(out), "--recipe=smoke", *sets, "--domain=agent", "--json"]
    main([*command, "--problems=16", "--effort=max"])
    (counts,) = json.loads(capsys.readouterr().out)["domains"]
    kept = read_conversations(out)
    assert 0 < len(kept) == counts["kept"] <= counts["accepted"] < counts["episodes"] == 128
    for conversation in kept:
        digits = [int(message.text) for message in conversation.messages]
        assert digits[1::2] == [(digit + 1) % 10 for digit in digits[::2]]

    for again, cause in ((out, "exists already"), (tmp_path / "none.jsonl", "none of 8 episodes")):
        with pytest.raises(SystemExit, match="2"):
            short = "--set=tasks.agent.max_tokens=3"
            main([*command[:2], str(again), *command[3:], "--problems=1", short])
        assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [out]
