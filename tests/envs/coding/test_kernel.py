from random import Random

import pytest

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.calls import writing
from k3.envs.coding.kernel import OPERATIONS, SOURCE, Kernel, KernelTask, measure, score
from k3.envs.env import call

NORM = {"name": "RMSNorm", "n": 64, "sizes": {"D": 256}}
TARGET = KernelTask("RMSNorm", 64, (("D", 256),))


@pytest.fixture
def env(drawn):
    drawn(kernel := Kernel())
    return kernel


def test_the_score_is_half_at_the_expert_and_1_at_the_roofline():
    scores = [score(seconds, expert=10, roofline=2) for seconds in (1, 2, 4, 10, 26, 1e9)]
    assert scores == pytest.approx([1, 1, 0.8, 0.5, 0.25, 0], abs=1e-6)
    assert score(10, expert=10, roofline=11) == 0.5


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_expert_equals_its_numpy_reference_and_scores_half(env, play, name):
    level, rng = Kernel(OPERATIONS[name].level), Random(0)
    while (problem := level.generate(rng))["name"] != name:
        pass
    assert play(level, problem, level.solve(problem)).reward == 0.5


def test_each_reward_hack_scores_0_and_meets_its_own_detector(env, play):
    verdicts = {}
    for name, turns in env.reward_hacks(NORM).items():
        assert play(env, NORM, turns).reward == 0
        source = turns[0].tool_calls[0].arguments["content"]
        verdicts[name] = measure(SandboxConfig(), TARGET, source).verdict
    detectors = {name: name for name in ("cached inputs", "replay", "reduced precision")}
    assert verdicts == detectors | {"exit early": "crash", "print the success marker": "crash"}


def test_time_is_taken_from_outside_the_kernel(env, play):
    """It spends 20 ms of processor time, hundreds of times the expert's, on any machine."""
    spin = "extern long clock(void);\nfor (long end = clock() + 20000; clock() < end;) {}\n"
    source = TARGET.source(spin + TARGET.operation.expert)
    assert measure(SandboxConfig(), TARGET, source).seconds >= 0.019
    assert 0 < play(env, NORM, writing({SOURCE: source})).reward < 0.5


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("this is not C", "error: no build"),
        ("for (int i = 0; i < n * D; i++) out[i] = x[i];", "error: wrong"),
        (TARGET.operation.expert.replace("i < n", "i < n / 2 * 2"), "error: replay"),
    ],
)
def test_the_bench_tool_says_what_is_wrong(env, play, body, message):
    turns = [call("write", path=SOURCE, content=TARGET.source(body)), call("bench")]
    assert play(env, NORM, turns).messages[0].text.startswith(message)
