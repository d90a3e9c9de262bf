from random import Random

import pytest

from k3.rl.diagnostics import GroupStats, Monitor

HEALTHY = {"malformed": 0.1, "truncated": 0, "groups_without_signal": 0.4, "entropy": 1.0}
HEALTHY |= {"repeats": 0.05, "success": 0.4}


def warnings_of(
    changes=lambda done: {}, trained=lambda done: 0.4, validated=lambda done: 0.4, seed=0
):
    """Of 30 steps of 8 groups, whose mean rewards are as noisy as real ones."""
    monitor, rng, found = Monitor(), Random(seed), {}
    monitor.add_validation(validated(0))
    for step in range(1, 31):
        rewards = [rng.gauss(trained(step / 30), 0.25) for _ in range(8)]
        stats = [GroupStats("env", {"success": (8 * reward, 8)}, None) for reward in rewards]
        monitor.add_step(HEALTHY | changes(step / 30), stats)
        if step % 10 == 0:
            monitor.add_validation(validated(step / 30))
        found = dict(monitor.warnings(final=step == 30)) | found
    return found


def rising(done):
    return 0.2 + 0.7 * done


def test_a_healthy_run_gets_no_warning():
    for seed in range(20):
        assert not warnings_of(seed=seed)
        assert not warnings_of(lambda done: {"entropy": 1 - 0.7 * done}, rising, rising, seed)


@pytest.mark.parametrize(
    ("changes", "kind", "remedy"),
    [
        (lambda done: {"malformed": 0.97}, "malformed", "with sft"),
        (lambda done: {"malformed": 0.97, "truncated": 0.9}, "malformed", "max_tokens"),
        (lambda done: {"groups_without_signal": 0.9}, "no signal", "easier"),
        (lambda done: {"groups_without_signal": 1, "over_budget": 1}, "no signal", "the budget"),
        (lambda done: {"entropy": 1.01 - done}, "entropy", "policy.entropy"),
        (lambda done: {"repeats": done}, "copying", "reward hacking"),
    ],
)
def test_each_fault_is_named_with_its_remedy(changes, kind, remedy):
    found = warnings_of(changes)
    assert list(found) == [kind] and remedy in found[kind]


def test_replies_that_soon_learn_to_end_get_no_warning_and_others_do():
    def cut_off(share):
        return {"malformed": share, "truncated": share}

    assert not warnings_of(lambda done: cut_off(0.7 * (1 - done)))
    assert "cut off" in warnings_of(lambda done: cut_off(0.7))["malformed"]


def test_a_reward_that_rises_only_in_training_is_named():
    found = warnings_of(trained=rising, validated=lambda done: 0.2)
    assert "validation went from 0.2 to 0.2" in found["validation"]
    assert not warnings_of(trained=rising, validated=lambda done: 0.9)
