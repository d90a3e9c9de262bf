import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from k3.model.parallel.experts import plan, transfers


def borrowed(work):
    ranks, experts = work.shape
    return (work > 0) & (np.arange(experts) // (experts // ranks) != np.arange(ranks)[:, None])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    ranks=st.integers(1, 64),
    own=st.integers(1, 14),
    pairs=st.integers(1, 5000),
    skew=st.sampled_from([0.005, 0.1, 1, 100]),
    uneven=st.booleans(),
    seed=st.integers(0, 2**32),
)
@example(ranks=64, own=14, pairs=8192 * 16, skew=0.1, uneven=False, seed=0)
@example(ranks=64, own=14, pairs=8192 * 16, skew=100, uneven=True, seed=0)
def test_any_routing_is_levelled_by_borrowing_from_one_rank(ranks, own, pairs, skew, uneven, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, pairs + 1, ranks) if uneven else np.full(ranks, pairs)
    counts = rng.multinomial(sizes, rng.dirichlet(np.full(ranks * own, skew)))
    work = plan(counts.sum(0), ranks)

    assert work.min() >= 0
    assert (work.sum(0) == counts.sum(0)).all()
    assert np.ptp(work.sum(1)) == bool(sizes.sum() % ranks)
    for guests in borrowed(work):
        assert guests.sum() <= own
        assert len(set(guests.nonzero()[0] // own)) <= 1

    sent, received = map(
        np.stack, zip(*(transfers(counts, work, r) for r in range(ranks)), strict=True)
    )
    assert (sent == received.transpose(1, 0, 2)).all()
    assert (sent.sum(1) == counts).all()
    assert (received.sum(1) == work).all()


@pytest.mark.parametrize(("experts", "ranks"), [(8, 2), (16, 4), (384, 16), (896, 8), (896, 64)])
def test_the_worst_case_is_reached(experts, ranks):
    """One rank's experts get nothing and all others as much, so no plan could borrow fewer."""
    loads = np.full(experts, 7 * ranks)
    loads[: experts // ranks] = 0
    most = borrowed(plan(loads, ranks)).sum(1).max()
    assert most == math.ceil(experts * (ranks - 1) / ranks**2)


def test_even_loads_borrow_nothing():
    assert not borrowed(plan(np.full(896, 5), 64)).any()
