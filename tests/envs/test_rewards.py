"""A file of prompts with reward functions, and what becomes of faults in a user's code."""

import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from pydantic import ValidationError

from k3.config.tasks import DomainConfig
from k3.data.corpus import SPLITS
from k3.envs import Task, call, say
from k3.envs.play import CutShort, apply_rewards, demonstration, play
from k3.envs.prompts import PromptReply, TrainerState
from k3.envs.task import every_problem
from k3.envs.trial import try_task
from k3.errors import UserError

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def user_code(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import user_code

    user_code.CALLS.clear()
    return user_code


@pytest.fixture
def domain(tmp_path):
    def make(*rewards, rows=None, **keys):
        rows = rows or [{"prompt": f"Question {n}", "number": n} for n in range(10)]
        file = tmp_path / f"prompts-{len([*tmp_path.iterdir()])}.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = [path if ":" in path else f"user_code:{path}" for path in rewards]
        return Task("support", DomainConfig(prompts=str(file), rewards=paths, **keys))

    return make


def scored(task, reply=say("Yes"), state=None):  # noqa: B008
    problems = [task.problem(0, p.content) for p in every_problem(task.sources[0])]
    return apply_rewards(problems, [PromptReply(p.content, reply, [5, 6]) for p in problems], state)


def own_line(marker):
    lines = (HERE / "user_code.py").read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"user_code.py:{number} "


@pytest.mark.parametrize("conversational", [False, True])
def test_a_function_is_called_as_trl_calls_it(conversational, domain, user_code):
    from types import SimpleNamespace

    trainer = pytest.importorskip("trl").GRPOTrainer
    prompts = [[{"role": "user", "content": text}] if conversational else text for text in "AB"]
    rows = [{"prompt": p, "groundTruth": [n], "Level": n} for n, p in enumerate(prompts)]
    scored(domain("spy", rows=rows), state=TrainerState(3, 40))
    stand_in = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=False),
        args=SimpleNamespace(report_to=[]),
        reward_funcs=[user_code.spy],
        reward_processing_classes=[None],
        reward_func_names=["spy"],
        state=SimpleNamespace(global_step=3),
        environments=None,
        _log_completion_extra=print,
        _log_metric=print,
    )
    completion = [{"role": "assistant", "content": "Yes"}] if conversational else "Yes"
    trainer._calculate_rewards(stand_in, rows, prompts, [completion] * 2, [[5, 6]] * 2)
    ours, theirs = user_code.CALLS
    assert ours.keys() == theirs.keys()
    assert (ours["trainer_state"].global_step, ours["trainer_state"].max_steps) == (3, 40)
    for key in theirs.keys() - {"trainer_state", "log_extra", "log_metric"}:
        assert ours[key] == theirs[key]


def test_rewards_are_weighed_and_kept_apart_and_none_abstains(domain):
    scores = scored(domain("length", "even_only", reward_weights=[2, 0.5]))
    assert [score.reward for score in scores[:4]] == [-6, -6, 4, -6]
    assert scores[1].rewards == {"length": -3, "even_only": None}
    assert scores[1].logged == {"even": 0.5}
    assert [math.isnan(s.reward) for s in scored(domain("even_only"))] == [False, True] * 5


def test_async_functions_run_together(domain):
    scores = scored(domain("meets", "meets", timeout_seconds=30))
    assert scores[0].rewards == {"meets": 1.5, "meets-2": 1.5}


def test_a_function_runs_on_the_main_thread_where_alarms_work(domain):
    assert scored(domain("sets_an_alarm"))[0].reward == 1


def test_a_function_that_is_defined_again_is_found_anew(domain, user_code, monkeypatch):
    task = domain("mine")
    for value in (1, 2):
        function = eval(f"lambda completions: [{value}] * len(completions)")
        monkeypatch.setattr(user_code, "mine", function, raising=False)
        assert scored(task)[0].reward == value


def test_calls_and_thinking_reach_a_function(domain, user_code):
    rows = [{"prompt": [{"role": "user", "content": "Pay"}]}]
    scored(domain("spy", rows=rows), call("pay", "Hm.", amount=3))
    ((message,),) = user_code.CALLS[0]["completions"]
    assert message["tool_calls"][0]["function"] == {"name": "pay", "arguments": {"amount": 3}}
    assert message["content"] == "<think>\nHm.\n</think>\n"


def test_a_reply_that_is_cut_short_is_still_scored(domain):
    def policy(history, tools):
        raise CutShort(say("Well"))

    (problem,) = domain("length").distinct("dev", 1)
    assert list(play(problem, policy))[-1].reward == -4


@pytest.mark.parametrize("count", [3, 4, 10, 99, 400])
def test_every_split_has_prompts_of_its_own_whatever_the_order(count, domain):
    rows = [{"prompt": f"Question {n // 2}", "number": n} for n in range(2 * count)]

    def splits(rows):
        task = domain("length", rows=rows)
        return [{p.content["prompt"] for p in task.distinct(s, 10**4)} for s in SPLITS]

    train, dev, test = found = splits(rows)
    assert train and dev and test
    assert len(train) + len(dev) + len(test) == len(train | dev | test) == count
    assert len(train) >= 0.6 * count or count < 10
    assert splits(rows[::-1]) == found


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "give envs, or prompts"),
        ({"prompts": "p"}, "needs rewards"),
        ({"prompts": "p", "rewards": ["polite"]}, "package.module:name"),
        ({"prompts": "p", "rewards": ["a:b"], "reward_weights": [1, 2]}, "2 weights for 1"),
        ({"prompts": "p", "rewards": ["a:b"], "envs": [{"name": "ledger"}]}, "not both"),
        ({"rewards": ["a:b"], "envs": [{"name": "ledger"}]}, "go with prompts"),
    ],
)
def test_a_domain_that_would_be_misread_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DomainConfig(**keys)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", r"raised ZeroDivisionError.*prompts-0.jsonl:4 \('Question 3'\)"),
        ("exits", r"called sys.exit\(0\)"),
        ("exits_later", r"called sys.exit\(0\)"),
        ("sleeps", "did not return in 0.3 seconds"),
        ("waits", "did not return in 0.3 seconds"),
        ("backtracks", "did not return in 0.3 seconds"),
        ("scalar", "returned 1.0, not a list"),
        ("short", "1 rewards for 10 completions"),
        ("texts", "gave '1', not a finite number"),
        ("infinite", "gave inf"),
        ("misspelt", "takes `numbers`.* keywords .*number"),
    ],
)
def test_a_faulty_function_gets_one_line_with_its_name_problem_and_line(name, words, domain):
    seconds = 0.3 if "seconds" in words else 60
    with pytest.raises(UserError, match=f"reward function user_code:{name} .*{words}") as caught:
        scored(domain(name, timeout_seconds=seconds))
    assert own_line(name) in str(caught.value).replace(",", " ")
    assert "prompts-0.jsonl:" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Raises", r"raised KeyError \('answer'\).* on the problem \{'number': \d+\}"),
        ("Exits", r"called sys.exit\(0\).* on the problem"),
        ("ExitsEarly", r"called sys.exit\(0\)"),
        ("Hangs", "did not return in 1 seconds.* on the problem .*timeout_seconds"),
        ("Bare", "returned 1.0, not Step.* on the problem"),
        ("Generous", "from 0 to 1"),
        ("Wordy", "began with 'Say it', not a list of Message"),
        ("Numeric", "drew 7, not a dict"),
        ("Unstorable", "not JSON values"),
    ],
)
def test_a_faulty_environment_shows_before_training(name, words, on_main_thread):
    seconds = 1 if name == "Hangs" else 60
    task = Task("mine", DomainConfig(envs=[{"name": f"user_code:{name}"}], timeout_seconds=seconds))
    place = rf"tasks\.mine\.envs\.0: the environment user_code:{name} .*{words}"
    with pytest.raises(UserError, match=place) as caught, ThreadPoolExecutor(1) as pool:
        try_task(task) if on_main_thread else pool.submit(try_task, task).result()
    assert own_line(name) in str(caught.value)


def test_a_faulty_domain_of_prompts_shows_before_training(domain, tmp_path, monkeypatch):
    try_task(domain("length", "even_only"))
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    for task, words in (
        (domain("scalar"), "returned 1.0"),
        (domain("absent"), "cannot import user_code:absent"),
        (domain("nowhere:reward"), "cannot import nowhere:reward"),
        (domain("script:reward"), r"sys.exit\(0\) at .*script.py:2"),
        (domain("length", rows=[{"prompt": "A"}, {"prompt": "B"}]), "three different prompts"),
    ):
        with pytest.raises(UserError, match=f"tasks.support: .*{words}"):
            try_task(task)


def test_demonstrations_are_asked_for_before_training_and_think_only_at_an_effort():
    sound, taught = (
        Task("mine", DomainConfig(envs=[{"name": f"user_code:{n}"}])) for n in ("Sound", "Taught")
    )
    try_task(sound)
    try_task(taught, demonstrations=True)
    with pytest.raises(UserError, match="gives no demonstrations"):
        try_task(sound, demonstrations=True)
    (problem,) = taught.sample(1, Random(0))
    plain, asked = (demonstration(problem, Random(0), efforts=e) for e in ((), ("low",)))
    assert (plain.effort, plain.messages[-1].thinking) == (None, "")
    assert (asked.effort, asked.messages[-1].thinking) == ("low", "I copy it.")


ROLLOUT = """
import signal, sys
from k3.config.tasks import EnvConfig
from k3.envs import Problem, guard, say
from k3.rl.hosts import EnvHost, open_hosts

guard.LAST_RESORT_SECONDS = 0.5
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
problem = Problem(EnvConfig(name=sys.argv[1]), {"number": 1}, float(sys.argv[2]))
with open_hosts(None) as hosts:
    hosts(EnvHost.start, 0, problem).result()
    hosts(EnvHost.step, 0, say(""), True, False).result()
"""


def rollout(name, seconds):
    path = os.pathsep.join([str(HERE), *sys.path])
    command = [sys.executable, "-c", ROLLOUT, f"user_code:{name}", str(seconds)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, text=True, **pipes)


def test_an_environment_that_hangs_does_not_outlive_sigterm():
    with rollout("Hangs", 600) as process:
        try:
            assert process.stdout.readline() == "hanging\n"
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 143
        finally:
            process.kill()


def test_an_environment_that_holds_the_interpreter_still_ends_the_process():
    with rollout("Backtracks", 2) as process:
        try:
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert f'user_code.py", line {own_line("Backtracks").split(":")[1]}' in errors
