import json
import os
import subprocess
import sys

import pytest

from k3.cli.main import main
from k3.config.tasks import EnvConfig, TasksConfig
from k3.envs import Env, InfrastructureError, Step, Work, check, say
from k3.envs.proof import prove
from k3.envs.task import BUILT_IN, build, env_class
from k3.errors import UserError
from k3.records.message import Message

NAMES = [name for name, path in BUILT_IN.items() if ".coding" not in path]

USERS = """
from k3.envs import Env, Step, say
from k3.records.message import Message

class Sound(Env):
    def generate(self, rng):
        return {"word": "".join(rng.choices("abcdef", k=6))}
    def prompt(self, problem):
        return [Message("user", f"Reverse {problem['word']}")]
    def step(self, reply):
        return Step(reward=float(reply.text == self.state["word"][::-1]))
    def demonstrate(self, problem, style):
        return [say(problem["word"][::-1])]
    def shortcuts(self, problem):
        return {"hedge": [say(problem["word"][::-1] + " or no")]}

class Lenient(Sound):
    def step(self, reply):
        return Step(reward=float(self.state["word"][::-1] in reply.text))

class PaysForSilence(Sound):
    def step(self, reply):
        return Step(reward=float(self.state["word"][::-1].startswith(reply.text)))

class PaysForNoise(Sound):
    def step(self, reply):
        return Step(reward=float(bool(reply.text) and " or " not in reply.text))

class Unsolved(Sound):
    def demonstrate(self, problem, style):
        return []

class Forgetful(Sound):
    seen = None
    def start(self, problem):
        self.seen = problem["word"][::-1]
        return super().start(problem)
    def step(self, reply):
        return Step(reward=float(reply.text == self.seen))
"""


@pytest.mark.parametrize("name", NAMES)
def test_every_verifier_is_proved_at_every_level(name):
    levels = range(1, env_class(name).levels + 1)
    verdicts = prove([EnvConfig(name=name, level=level) for level in levels], problems=1)
    assert [verdict for verdict in verdicts if not verdict.ok] == []
    assert len(verdicts) >= 7


@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("Sound", []),
        ("Lenient", ["hedge"]),
        ("PaysForSilence", ["empty"]),
        ("PaysForNoise", ["random"]),
        ("Unsolved", ["reference"]),
        ("Forgetful", ["paused reference"]),
    ],
)
def test_the_command_finds_the_fault_in_a_users_verifier(
    name, failing, tmp_path, monkeypatch, capsys
):
    (tmp_path / "reversals.py").write_text(USERS)
    monkeypatch.syspath_prepend(tmp_path)
    status = 0
    try:
        main(["env", "check", f"reversals:{name}", "--json"])
    except SystemExit as exit:
        status = exit.code
    rows = json.loads(capsys.readouterr().out)
    assert {tuple(row) for row in rows} == {("env", "policy", "score", "ok")}
    assert [row["policy"] for row in rows if not row["ok"]] == failing
    assert status == len(failing)


def test_a_file_too_short_to_train_on_can_still_be_proved(tmp_path, capsys):
    (file := tmp_path / "one.jsonl").write_text('{"question": "6*7?", "answer": "#### 42"}')
    main(["env", "check", "mathematics", "--file", str(file), "--json"])
    assert json.loads(capsys.readouterr().out)[0]["score"] == 1
    domain = {"envs": [{"name": "mathematics", "file": str(file)}]}
    with pytest.raises(UserError, match=r"one\.jsonl has no problem in the .* a few dozen"):
        check(TasksConfig(general=domain, agent=domain, coding=domain), vision=False)


class Essay(Env):
    def generate(self, rng):
        return {"topic": rng.random()}

    def prompt(self, problem):
        return [Message("user", "Write.")]

    def step(self, reply):
        return Step(judged=Work("Write.", reply.text))

    def solve(self, problem):
        return [say("A fine essay.")]


def test_what_only_a_judge_can_refuse_is_not_proved_without_one(monkeypatch):
    monkeypatch.setattr("k3.envs.task.env_class", lambda name: Essay)

    def failing(judge):
        return [v.policy for v in prove([EnvConfig(name="essay")], judge=judge) if not v.ok]

    def broken(work):
        raise InfrastructureError

    assert failing(None) == ["empty", "random"]
    assert failing(lambda work: 0.8 * ("fine" in work.text)) == []
    assert failing(lambda work: 0.0) == ["reference", "paused reference"]
    with pytest.raises(InfrastructureError):
        failing(broken)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "serch"], "did you mean 'search'"),
        (["check", "search", "--level", "9"], "level must be at most 4"),
        (["check", "needle", "--options", "{lines: many}"], "needle.options.lines"),
        (["check", "needle", "--options", "{level: 2}"], "a key of its own"),
        (["check", "needle", "--options", "3"], "expected a mapping"),
        (["check", "needle", "--file", "x.jsonl"], "needle.file"),
        (["check", "knowledge", "--file", "absent.jsonl"], "absent.jsonl"),
        (["check", "--level", "2"], "needs ENV"),
        (["check", "search", "--recipe", "smoke"], "no entry"),
        (["play", "ledger", "--model", "m", "--url", "nowhere"], "--url"),
        (["play", "writing", "--model", "m"], "only a judge"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["env", *arguments])
    assert message in capsys.readouterr().err


def test_a_recipe_that_needs_a_judge_and_has_none_is_refused():
    fine = {"envs": [{"name": "ledger"}]}
    tasks = TasksConfig(general=fine, agent={"envs": [{"name": "writing"}]}, coding=fine)
    check(tasks, vision=False, judge=True)
    with pytest.raises(UserError, match=r"tasks\.agent\.envs\.0: only a judge"):
        check(tasks, vision=False, judge=False)


def test_an_environment_is_built_once_until_its_file_changes(tmp_path):
    file = tmp_path / "questions.jsonl"
    file.write_text('{"question": "q", "answer": "old"}')
    entry = EnvConfig(name="knowledge", file=str(file))
    first, second = build(entry), build(entry)
    assert first is not second
    assert first.given is second.given
    file.write_text('{"question": "q", "answer": "new"}')
    os.utime(file, (1, 1))
    assert build(entry).given[0]["answers"] == ["new"]


def test_problems_are_the_same_in_every_process_and_heavy_modules_load_late():
    program = """
import hashlib, json, sys
from random import Random
from k3.config.tasks import EnvConfig
from k3.envs.task import build, env_class
assert not {"sympy", "mcp", "torch", "k3.envs.search"} & set(sys.modules)
for name in sys.argv[1:]:
    env = build(EnvConfig(name=name, level=env_class(name).levels))
    drawn = [env.generate(Random(seed)) for seed in range(4)]
    print(hashlib.md5(json.dumps(drawn).encode()).hexdigest())
"""
    command = [sys.executable, "-c", program, *(name for name in NAMES if name != "digits")]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second


def test_play_shows_a_models_episode_and_its_reward(endpoint, capsys):
    def respond(request):
        last = request["messages"][-1]
        assert [tool["function"]["name"] for tool in request["tools"]] == ["bill", "pay"]
        if last["content"] == "ok":
            return "Paid.\x1b[2J"
        name, arguments = "bill", {"name": last["content"].split()[-1].rstrip(".")}
        if last["role"] == "tool":
            assert last["tool_call_id"] == "c1"
            name, arguments = "pay", {"amount": eval(last["content"])}
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}

    command = ["env", "play", "ledger", "--model", "m", "--url", endpoint(respond)]
    main([*command, "--site", "local"])
    shown = capsys.readouterr().out
    assert "→ pay" in shown
    assert "Paid.\\x1b[2J\n" in shown
    assert "Reward: 1\n" in shown
    main([*command, "--episodes", "2", "--json"])
    episodes = json.loads(capsys.readouterr().out)
    assert [(e["reward"], len(e["contexts"][0])) for e in episodes] == [(1, 6)] * 2


def test_play_gives_no_reward_when_the_endpoint_fails(endpoint, capsys):
    with pytest.raises(SystemExit, match="status 400"):
        main(["env", "play", "ledger", "--model", "m", "--url", endpoint(lambda _: None)])
    assert "Reward" not in capsys.readouterr().out
