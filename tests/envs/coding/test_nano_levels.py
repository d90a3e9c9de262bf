import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.calls import results
from k3.envs.coding.functions import LinearFunction
from k3.envs.coding.repair import Repair
from k3.envs.env import call, say
from k3.sandbox import SandboxError, choice, process

FUNCTION = {"a": 3, "sign": -1, "c": 7, "x": 4, "y": 5}
LINE = {"line": {"x": 3, "b": 4, "a": 2, "c": 5, "wrong": 7}}


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        ("f = lambda x, y: 7 - y + x + x + x\nprint('hello', end='')", 1),
        ("Here:\n```python\ndef f(x, y):\n    return 3*x-y+7\n```\n```\nf(4, 5)\n```", 1),
        ("def f(x, y): return 14", 0),
        ("def f(x, y): return 3*x-y+6", 0),
        ("def f(x, y: return", 0),
        ("\0\ud800", 0),
        ("", 0),
    ],
)
def test_a_program_is_judged_by_running_it_even_off_the_main_thread(play, program, reward):
    results.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(play, LinearFunction(), FUNCTION, [say(program)]).result()
    assert step.reward == reward


@pytest.mark.parametrize("env", [LinearFunction(), Repair(1)])
def test_the_verifier_is_proved_without_bubblewrap_too(prove, env, monkeypatch):
    assert {"exit early", "print the success marker", "equal everything"} <= prove(env)
    monkeypatch.setattr(choice.Bubblewrap, "obstacle", lambda _: "a laptop")
    monkeypatch.setattr(env, "sandbox_config", SandboxConfig(retries=41))
    env.require()
    assert prove(env)


def test_the_smallest_repair_is_one_short_turn(play):
    env = Repair(1)
    assert env.tools == ()
    (prompt,) = env.start(LINE)
    assert prompt.text == "def f(x):\n    return (x+4)*2+7\nFix the last number so that f(3)==19"
    (reply,) = env.demonstrate(LINE, "long")
    assert reply.thinking == "Step by step: 3+4=7, then 7*2=14, then 19-14=5, so c is 5"
    assert reply.text == "def f(x):\n    return (x+4)*2+5"
    assert play(env, LINE, [call("shell", command="ls")]).messages == ()


def test_the_smallest_repair_has_thousands_of_problems_whose_working_is_true():
    env, rng = Repair(1), Random(0)
    problems = {env.identity(p): p for p in (env.generate(rng) for _ in range(8000))}
    assert len(problems) > 2000
    for problem in list(problems.values())[:200]:
        for style in ("short", "medium", "long"):
            steps = re.findall(r"(\S+)=(\d+)", env.demonstrate(problem, style)[0].thinking)
            assert steps
            assert all(eval(left) == int(right) for left, right in steps)


def test_a_verdict_is_remembered_and_a_failure_is_not(play, monkeypatch):
    def fail(*_):
        raise SandboxError("it was killed")

    results.cache_clear()
    env = Repair(1)
    right, other = env.solve(LINE), [say("f = lambda x: 2 * x + 13")]
    assert play(env, LINE, right).reward == 1
    with monkeypatch.context() as patch:
        patch.setattr(process.Guest, "execute", fail)
        patch.setattr(choice, "FIRST_WAIT", 0)
        assert play(env, LINE, right).reward == 1
        with pytest.raises(SandboxError):
            play(env, LINE, other)
    assert play(env, LINE, other).reward == 1
