import pytest
import torch

from k3.kernels.carry import Carry
from k3.kernels.kda import DecayGate, kda, kda_with_state
from k3.kernels.kda.reference import recurrent
from k3.records.batch import offsets

pytestmark = pytest.mark.usefixtures("implementation")

RAGGED = [1, 2, 16, 17, 83, 3]


def inputs(tokens, heads=2, dk=16, dv=12):
    """q, k, v, z, beta, and the gate's two parameters."""
    q, k, z = torch.randn(3, tokens, heads, dk)
    v, beta = torch.randn(tokens, heads, dv), torch.rand(tokens, heads)
    return q, k, v, 3 * z, beta, torch.randn(heads) / 3, torch.randn(heads * dk) - 2


def ours(cu, bound=-5.0, carry=None):
    return lambda *x: kda(*x[:5], DecayGate(*x[5:], bound), cu, carry)


def exact(cu, bound=-5.0, states=False):
    def function(*inputs):
        q, k, v, z, beta, log_rate, bias, *start = (x.double() for x in inputs)
        z, rate = z + bias.view(z.shape[1:]), log_rate.exp()[:, None]
        g = bound / (1 + (-rate * z).exp()) if bound else -rate * z.logaddexp(z.new_zeros(()))
        o, end = recurrent(q, k, v, g, beta, cu, *start)
        return (o.float(), end.float()) if states else o.float()

    return function


@pytest.mark.parametrize(("dk", "dv"), [(16, 12), (32, 32), (20, 50), (128, 128), (8, 130)])
def test_kda_equals_the_recurrence_with_gradients(agree, dk, dv):
    lengths = RAGGED if dv < 100 else [19, 2]
    cu = offsets(lengths)
    agree(ours(cu), exact(cu), *inputs(sum(lengths), dk=dk, dv=dv))


@pytest.mark.parametrize("bound", [-5.0, None])
def test_gradients_flow_from_the_end_state_to_the_start_state(agree, bound):
    lengths = [70, 0, 1, 16]
    cu, start = offsets(lengths), torch.randn(4, 2, 16, 12)
    agree(
        lambda *x: kda_with_state(*x[:5], DecayGate(*x[5:7], bound), cu, x[7]),
        exact(cu, bound, states=True),
        *inputs(sum(lengths)),
        start,
    )


@pytest.mark.parametrize("z", [8.5, -15], ids=["-4.999", "-1e-6"])
def test_gradients_survive_gates_at_either_end(agree, z):
    q, k, v, level, beta, log_rate, bias = inputs(40)
    cu, level = offsets([40]), torch.full_like(level, z)
    agree(ours(cu), exact(cu), q, k, v, level, beta, log_rate * 0, bias * 0, tolerance=1e-3)


def test_a_repeated_key_that_never_decays_keeps_its_precision(agree):
    """The triangular system is then at its worst."""
    q, k, v, z, beta, *gate = inputs(40)
    cu, k = offsets([40]), k[:1] + 0.05 * k
    agree(ours(cu), exact(cu), q, k, v, z * 0 - 12, beta * 0 + 0.999, *gate, tolerance=2e-4)


def test_an_unbounded_gate_does_not_overflow(agree):
    q, k, v, z, *rest = inputs(40)
    cu, z = offsets([25, 15]), z.sign() * (z.abs() * 0.7).exp()
    agree(ours(cu, None), exact(cu, None), q, k, v, z, *rest, tolerance=1e-4)


def test_a_later_token_changes_no_earlier_output(device, low_precision):
    torch.manual_seed(0)
    (*first, log_rate, bias), other = inputs(40), inputs(40)[:5]
    second = [torch.cat([a[:21], b[21:]]) for a, b in zip(first, other, strict=True)]
    gate, dtype = (log_rate.to(device), bias.to(device)), low_precision
    with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
        a, b = (
            ours(offsets([40]))(*(t.to(device, dtype) for t in x), *gate) for x in (first, second)
        )
    assert torch.equal(a[:21], b[:21])
    assert not torch.equal(a[21], b[21])


@pytest.mark.parametrize("bound", [-5.0, None])
def test_a_carried_state_continues_its_own_row_and_replays(device, bound):
    torch.manual_seed(0)
    x, states, row = inputs(30), torch.zeros(3, 2, 16, 12, device=device), torch.tensor([1])

    def read(first, last, update=True):
        part = [*(t[first:last] for t in x[:5]), *x[5:]]
        function = ours(offsets([last - first]), bound, Carry(states, row, update))
        return function(*(t.to(device) for t in part)).cpu()

    head, guessed = read(0, 19), read(19, 27, update=False)
    replayed, step, tail = read(19, 22), read(22, 23), read(23, 30)
    expected, end = exact(offsets([30]), bound, states=True)(*x)
    torch.testing.assert_close(torch.cat([head, replayed, step, tail]), expected)
    torch.testing.assert_close(guessed, expected[19:27])
    torch.testing.assert_close(states[1].cpu(), end[0])
    assert not states[[0, 2]].any()
