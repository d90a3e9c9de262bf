from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from k3.eval.benchmarks.suite import centred_mean
from k3.eval.deployment import acceptance
from k3.eval.environments import best_of
from k3.eval.statistics import Sample, average, gain, share


@pytest.mark.parametrize(("hits", "n"), [(0, 1), (0, 30), (1, 7), (29, 30), (30, 30)])
def test_wilsons_interval_is_scipys(hits, n):
    ours = share("", "", np.arange(n) < hits)
    theirs = stats.binomtest(hits, n).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs))


@pytest.mark.parametrize("partial", [False, True])
def test_pass_at_k_is_the_mean_over_all_subsets(partial):
    rewards = np.random.default_rng(0).random((20, 6))
    rewards = rewards if partial else (rewards < np.linspace(0, 1, 20)[:, None]).astype(float)
    for k in range(1, 7):
        naive = [np.mean([max(subset) for subset in combinations(row, k)]) for row in rewards]
        assert best_of(rewards, k) == pytest.approx(naive)


@pytest.mark.parametrize(("won", "lost"), [(0.02, 0.0), (0.15, 0.05), (0.3, 0.3)])
def test_a_paired_interval_covers_the_true_difference(won, lost):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        outcome = rng.choice([1, -1, 0], 60, p=[won, lost, 1 - won - lost])
        found = gain("", "", outcome == 1, outcome == -1)
        covered.append(found.low <= won - lost <= found.high)
    assert np.mean(covered) > 0.92


def test_pairing_shows_a_difference_that_the_two_intervals_hide():
    hardness = np.random.default_rng(0).uniform(10, 1000, 50)
    ours, theirs = average("", "", hardness + 3), average("", "", hardness)
    assert ours.finding("").low < theirs.finding("").high
    difference = ours.less(theirs, "")
    assert (difference.low, difference.high) == pytest.approx((3, 3))


def test_the_cost_of_a_rare_success_has_no_upper_bound():
    once = Sample("", "", np.full(10, 7.0), np.eye(10)[0]).finding("")
    assert (once.value, once.high) == (70, np.inf) and once.low < 70
    assert Sample("", "", np.ones(10), np.zeros(10)).finding("").value == np.inf


def test_the_centred_mean_of_nanochats_scores_is_its_chatcore():
    # The SFT column of the report card in nanochat's README, and the sizes of the five sets.
    card = [(0.2807, 1172), (0.3876, 2376), (0.3151, 14042), (0.0455, 1319), (0.0854, 164)]
    samples = [Sample("", "", 1.0 * (np.arange(n) < round(p * n))) for p, n in card]
    found = centred_mean(list(zip(samples, [0.25, 0.25, 0.25, 0, 0], strict=True))).finding("")
    assert found.value == pytest.approx(0.0884, abs=5e-5)


def test_acceptance_recovers_the_chance_of_each_guess():
    rng, chances, replies = np.random.default_rng(0), [0.9, 0.6, 0.3], []
    for length in rng.integers(2, 30, 1500):
        strides = [1]
        while sum(strides) < length:
            stood = int((rng.random(3) < chances).cumprod().sum())
            strides.append(min(stood + 1, length - sum(strides)))
        replies.append(strides)
    assert [f.value for f in acceptance(replies, 3)] == pytest.approx(chances, abs=0.02)
