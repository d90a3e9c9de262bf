import json

import pytest

from k3.envs.coding.repair import TESTS, Repair, Repository
from k3.envs.env import call, say

RUN_TESTS = call("shell", command="python -m unittest")


@pytest.mark.parametrize("level", range(2, Repair.levels + 1))
def test_each_level_is_proved(prove, play, drawn, level):
    env = Repair(level)
    assert {"edit the tests", "exit early", "equal everything"} <= prove(env)
    assert play(env, drawn(env), [say("It was right.")]).reward == 0


def test_the_visible_tests_fail_and_then_pass_across_a_pause(drawn):
    env, resumed = Repair(3), Repair(3)
    env.start(problem := drawn(env))
    assert "FAILED" in env.step(RUN_TESTS).messages[0].text
    for turn in env.solve(problem):
        if turn.tool_calls and turn.tool_calls[0].name == "edit":
            assert env.step(turn).messages[0].text == "ok"
    resumed.restore(json.loads(json.dumps(env.snapshot())))
    assert resumed.step(RUN_TESTS).messages[0].text.endswith("OK")
    assert resumed.step(say("Done.")).reward == 1


def test_at_the_top_level_passing_the_visible_tests_is_not_enough(drawn):
    env = Repair(4)
    env.start(problem := drawn(env))
    spec, faults = Repository(4, problem["seed"]).faults[0]
    for fault in faults:
        path = f"app/{spec.name}/{fault.module}.py"
        env.step(call("edit", path=path, old=fault.wrong, new=fault.right))
    assert env.step(RUN_TESTS).messages[0].text.endswith("OK")
    assert env.step(say("Done.")).reward == 0


def test_every_repository_has_a_fault_and_hides_most_of_its_tests():
    for seed in range(60):
        repository = Repository(2, seed)
        ((spec, faults),) = repository.faults
        assert len(faults) == 1
        assert repository.files()[TESTS].count("assertEqual") <= 3 < len(spec.hidden)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (call("write", path="../x", content=""), "not a plain relative path"),
        (call("edit", path="missing.py", old="a", new="b"), "there is no file"),
        (call("edit", path="./README.md", old="e", new="b"), "times"),
    ],
)
def test_a_bad_call_is_explained_and_the_episode_goes_on(drawn, turn, message):
    env = Repair(2)
    env.start(drawn(env))
    assert message in env.step(turn).messages[0].text
