import pytest
import torch

from k3.kernels.carry import Carry
from k3.kernels.kda import kda
from k3.kernels.kda.reference import recurrent
from k3.kernels.kda.tiled import tiled
from k3.records.batch import offsets

RAGGED = [1, 2, 16, 17, 45, 3]


def inputs(tokens, heads=2, dk=16, dv=12):
    q, k, g = (torch.randn(tokens, heads, dk) for _ in range(3))
    return q, k, torch.randn(tokens, heads, dv), -5 * (3 * g).sigmoid(), torch.rand(tokens, heads)


def exact(cu):
    return lambda *x: recurrent(*(t.double() for t in x), cu)[0].float()


def test_tiled_equals_the_recurrence_with_states_and_gradients(agree):
    cu = offsets(RAGGED)
    start = torch.randn(len(RAGGED), 2, 16, 12)
    agree(
        lambda *x: tiled(*x[:5], cu, x[5]),
        lambda *x: recurrent(*x[:5], cu, x[5]),
        *inputs(sum(RAGGED)),
        start,
    )


@pytest.mark.parametrize(("dk", "dv"), [(16, 12), (32, 32), (20, 50), (128, 128), (8, 130)])
def test_kda_equals_the_recurrence_with_gradients(agree, kernels, dk, dv):
    cu = offsets(RAGGED)
    agree(lambda *x: kda(*x, cu), exact(cu), *inputs(sum(RAGGED), dk=dk, dv=dv))


@pytest.mark.parametrize("gate", [-4.999, -1e-6])
def test_gradients_survive_gates_at_either_end(agree, kernels, gate):
    q, k, v, g, beta = inputs(40)
    cu = offsets([40])
    agree(lambda *x: kda(*x, cu), exact(cu), q, k, v, g * 0 + gate, beta, tolerance=2e-4)


def test_an_unbounded_gate_does_not_overflow(agree, kernels):
    q, k, v, g, beta = inputs(40)
    g, cu = -(4 * torch.randn_like(g)).exp(), offsets([25, 15])
    agree(lambda *x: kda(*x, cu, bounded=False), exact(cu), q, k, v, g, beta, tolerance=1e-4)


def test_a_later_token_changes_no_earlier_output_in_bf16(kernels):
    torch.manual_seed(0)
    first, other = ([x.bfloat16() for x in inputs(40)] for _ in range(2))
    second = [torch.cat([a[:21], b[21:]]) for a, b in zip(first, other, strict=True)]
    with torch.autocast("cpu", torch.bfloat16):
        a, b = (kda(*x, offsets([40])) for x in (first, second))
    assert torch.equal(a[:21], b[:21])
    assert not torch.equal(a[21], b[21])


def test_a_carried_state_continues_its_own_row(kernels):
    torch.manual_seed(0)
    x, states, row = inputs(30), torch.zeros(3, 2, 16, 12), torch.tensor([1])
    head = kda(*(t[:19] for t in x), offsets([19]), Carry(states, row))
    kda(*(t[:5] for t in x), offsets([5]), Carry(states, row, update=False))
    tail = kda(*(t[19:] for t in x), offsets([11]), Carry(states, row))
    expected, end = recurrent(*x, offsets([30]))
    torch.testing.assert_close(torch.cat([head, tail]), expected)
    torch.testing.assert_close(states[1], end[0])
    assert not states[[0, 2]].any()
