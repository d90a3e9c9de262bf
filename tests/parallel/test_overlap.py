"""What travels, and what is computed meanwhile. Nothing here is timed."""

import exchanges
import pytest
import torch
from on_ranks import SHAPE, Training, compute, train

from k3.cli.benchmarks.overlap import Span, Trace, overlap
from k3.config.compute import ParallelConfig
from k3.config.site import Hardware
from k3.model.parallel import experts
from k3.pipeline.sizing import cost
from k3.pipeline.sizing.workload import Workload, shape_of

EVERY = list(range(16))
SKEWED = [0, 1, 2, 3, 4, 9]
"""The last rank's experts get nothing, and two other ranks have a pair in one chunk alone."""
WEIGHTS = 3
"""The dimensions of what is lent."""


@pytest.mark.parametrize("among", [EVERY, SKEWED], ids=["even", "skewed"])
@pytest.mark.parametrize("kind", ["plain", "rounded", "adapted", "packed, adapted and rounded"])
def test_experts_in_chunks_equal_the_whole_layer(ranks, kind, among):
    for ours, theirs in ranks(exchanges.in_chunks, kind, among):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_every_exchange_of_the_experts_is_in_flight_while_products_are_issued(ranks):
    for transfers, _ in ranks(exchanges.expert_transfers, "plain", EVERY, trains=True):
        # The counts; four chunks and the borrowed experts' pairs, there and back; three matrices.
        assert [t.backward for t in transfers] == [False] * (1 + 13) + [True] * 13
        assert all(t.products for t in transfers)


def test_every_hop_of_the_ring_is_in_flight_while_its_last_rank_attends(ranks):
    results = ranks(exchanges.ring_transfers)
    for _, ours, theirs in results:
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    transfers = results[-1][0]
    # Three ranks' keys come; then the farther two's again, and three gradients leave.
    assert [t.backward for t in transfers] == [False] * 3 + [True] * 5
    assert all(t.products for t in transfers)


@pytest.mark.parametrize("kind", ["rounded", "adapted and rounded"])
def test_tokens_loans_and_gradients_travel_in_bf16_and_qat_rounds_first(ranks, kind):
    results = ranks(exchanges.expert_transfers, kind, SKEWED, trains=True, bf16=True)
    for (_, *transfers), error in results:
        sorts = {(t.dimensions, t.backward, t.dtype) for t in transfers}
        assert sorts == {(d, back, torch.bfloat16) for d in (2, WEIGHTS) for back in (False, True)}
        assert error < 1e-5


@pytest.mark.parametrize("kind", ["plain", "packed", "adapted"])
def test_sampling_borrows_experts_only_where_that_pays(ranks, kind):
    def run(**limits):
        return ranks(exchanges.expert_transfers, kind, SKEWED, trains=False, **limits)

    for transfers, error in run(chunk_pairs=4096):
        assert [t.dimensions for t in transfers] == [1, 2, 2] and error < 1e-5
    for transfers, error in run(loan_pairs=4):
        assert any(t.dimensions == WEIGHTS for t in transfers) and error < 1e-5


@pytest.mark.parametrize(("zero", "reductions"), [(1, 1), (2, 2)])
def test_zero_1_reduces_once_a_step_and_zero_2_for_each_micro_batch(ranks, zero, reductions):
    traced = ranks(exchanges.reductions, compute(data=4, zero=zero), 8)
    assert traced == pytest.approx([reductions] * 4, rel=0.02)


def test_beside_wide_experts_a_context_lies_within_a_node(ranks, parent):
    wide, narrow = (ParallelConfig(expert=n, context=2, nodes=n // 4) for n in (32, 16))
    assert wide.context_first and not narrow.context_first
    metrics, weights = train(parent, compute(), Training(steps=1))
    results = ranks(exchanges.with_context_first, parent)
    assert [groups for groups, _ in results[1:3]] == [((0, 1), (1, 3)), ((2, 3), (0, 2))]
    for _, (own_metrics, own_weights) in results:
        assert own_metrics[0] == pytest.approx(metrics[0], rel=1e-4)
        torch.testing.assert_close(own_weights, weights, atol=1e-4, rtol=0)


def test_the_benchmark_counts_no_wait_for_a_late_rank_and_weighs_by_bytes():
    early = Trace({"gloo:all_to_all": [Span(0, 10, 3), Span(20, 30, 1)]}, [Span(0, 8)])
    late = Trace({"gloo:all_to_all": [Span(6, 10, 3), Span(20, 30, 1)]}, [Span(0, 15)])
    assert overlap(early, late, ("gloo:",)) == pytest.approx(3 / 4 * (0.5 + 1) / 2)
    sender = Trace({"gloo:send": [Span(4, 50, 1)]}, [Span(0, 50)])
    receiver = Trace({"gloo:recv": [Span(0, 8, 1)]}, [Span(0, 5)])
    assert overlap(sender, receiver, ("gloo:",)) == 0.25


@pytest.mark.parametrize(
    ("mesh", "share"),
    [
        ({"expert": 2}, cost.OVERLAP["expert"]),
        ({"context": 2}, cost.OVERLAP["ring"]),
        ({"pipeline": 2, "virtual_stages": 2}, cost.OVERLAP["pipeline"]),
        ({"data": 2, "zero": 3}, cost.OVERLAP["zero 3"]),
        ({"pipeline": 2}, 0),
        ({"data": 2, "zero": 2}, 0),
    ],
)
def test_the_plan_hides_no_more_than_was_traced_or_than_is_computed(mesh, share):
    assert (cost.CHUNKS, cost.CHUNK_PAIRS) == (experts.CHUNKS, experts.CHUNK_PAIRS)
    load, site = Workload(8192, "all", 1, 2**20), compute(8192, **mesh)
    slow, fast = (cost.step_seconds(shape_of(SHAPE), load, site, Hardware(), r) for r in (1, 1e20))
    sending = slow.exposed + slow.hidden
    assert 0.9 * share <= slow.hidden / sending <= share + 1e-9
    assert fast.hidden <= fast.computing and fast.exposed == pytest.approx(sending, rel=1e-3)
