"""What only the engine uses."""

import itertools

import pytest
import torch
from scipy import stats

from k3.kernels.matmul import grouped_linear, holding, linear
from k3.kernels.matmul import reference as dense
from k3.kernels.packed import packed_linear
from k3.kernels.paged_attention import Visible, paged_attention
from k3.kernels.sample import reference, sample
from k3.model.mx import pack_mxfp4, unpack_mxfp4


def draw(operation, logits, temperature, floor=-torch.inf, seeds=None, positions=None):
    rows = len(logits)
    seeds = torch.arange(rows) if seeds is None else seeds
    positions = torch.zeros_like(seeds) if positions is None else positions
    settings = (torch.full((rows,), float(value)) for value in (temperature, floor))
    return operation(logits, *settings, seeds, positions)


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_softmax_above_the_floor(kernels, varied):
    n, logits = 20000, torch.linspace(-2, 2, 70)
    streams = {"seeds": torch.full((n,), 2**40), varied: torch.arange(n)}
    tokens, log_probs, entropies = draw(sample, logits.expand(n, -1), 0.8, logits[10], **streams)
    counts, chances = tokens.bincount(minlength=70), (logits[10:].double() / 0.8).softmax(0)
    assert stats.chisquare(counts[10:], chances * n).pvalue > 0.001
    whole = torch.distributions.Categorical(logits=logits / 0.8)
    torch.testing.assert_close(log_probs, whole.log_prob(tokens))
    torch.testing.assert_close(entropies, whole.entropy().expand(n))
    assert stats.pearsonr(tokens[1:], tokens[:-1]).pvalue > 0.001


@pytest.mark.parametrize("size", [1, 3, 64, 1000])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1, 50])
def test_both_implementations_draw_the_same_tokens(size, temperature):
    generator = torch.Generator().manual_seed(size)
    logits = torch.randn(100, size, generator=generator) * 4
    streams = {"seeds": torch.randint(2**63 - 1, (100,), generator=generator)}
    streams["positions"] = torch.arange(100) * 9973
    got, expected = (draw(f, logits, temperature, **streams) for f in (sample, reference.sample))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert temperature or torch.equal(got[0], logits.argmax(1))


@pytest.mark.parametrize("size", [1, 70, 5000])
def test_every_implementation_draws_the_references_tokens_under_each_rows_settings(device, size):
    """The largest size spans three of the Triton kernel's blocks, and a grammar bans the first."""
    generator = torch.Generator().manual_seed(size)
    logits = torch.randn(12, size, generator=generator) * 4
    logits[::5, : size // 2] = -torch.inf
    logits[0, size // 2 :] = 1
    temperatures = torch.tensor([0, 1e-5, 0.7, 1, 1, 50]).repeat(2)
    floors = logits.topk(min(3, size)).values[:, -1].masked_fill(torch.arange(12) < 6, -torch.inf)
    seeds = torch.randint(2**63 - 1, (12,), generator=generator)
    settings = (temperatures, floors, seeds, torch.arange(12) * 9973)
    got = tuple(x.cpu() for x in sample(logits.to(device), *settings))
    torch.testing.assert_close(got, reference.sample(logits, *settings), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loads", [(3, 0, 1, 40, 0), (0, 0, 0, 0, 1), (0, 0, 0, 0, 0)])
def test_the_packed_product_equals_the_unpacked_one(device, loads):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(5, 70, 160, generator=generator) * torch.logspace(-3, 1, 160)
    weights[:, :, :32] = 0
    codes, scales = pack_mxfp4(weights)
    x, offsets = (
        torch.randn(sum(loads), 160, generator=generator),
        torch.tensor([0, *loads]).cumsum(0),
    )
    expected = dense.grouped_linear(x, unpack_mxfp4(codes, scales), offsets)
    got = packed_linear(*(t.to(device) for t in (x, codes, scales, offsets)))
    torch.testing.assert_close(got.cpu(), expected, atol=1e-4, rtol=1e-5)


def test_the_packed_product_decodes_every_byte_exactly_and_keeps_a_nan(device):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    scales = torch.tensor([*range(30, 240, 14), 255], dtype=torch.uint8).view(1, 16, 1)
    inputs = (torch.eye(32), codes, scales, torch.tensor([0, 32]))
    got, expected = packed_linear(*(t.to(device) for t in inputs)), unpack_mxfp4(codes, scales)
    torch.testing.assert_close(got.T.cpu(), expected[0], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 130), (200, 1030, 300)])
def test_a_held_weight_gives_the_bits_of_one_that_is_not(shape):
    torch.manual_seed(0)
    rows, inputs, outputs = shape
    x, stack = torch.randn(rows, inputs), torch.randn(3, outputs, inputs)
    matrix, offsets = stack[1], torch.tensor([0, rows // 3, rows // 3, rows])
    with torch.no_grad():
        expected = linear(x, matrix), grouped_linear(x, stack, offsets)
        with holding([matrix, stack]):
            got = linear(x, matrix), grouped_linear(x, stack, offsets)
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dk", "dv", "softcap", "sinks"),
    [(9, 3, 64, 64, None, False), (4, 1, 21, 83, 2.0, True), (2, 2, 4, 4, None, True)],
)
def test_paged_attention_equals_a_softmax_for_each_query(
    kernels, heads, kv_heads, dk, dv, softcap, sinks
):
    torch.manual_seed(0)
    keys, values = torch.randn(200, kv_heads, dk), torch.randn(200, kv_heads, dv)
    table, sequences = 1 + torch.randperm(199)[:150].view(3, 50), torch.tensor([0, 1, 1, 1, 2])
    firsts, ends = torch.tensor([0, 3, 4, 5, 0]), torch.tensor([50, 20, 21, 22, 1])
    keys[0] = values[0] = torch.nan
    table[1, 22:] = table[2, 1:] = 0
    q, sink = torch.randn(5, heads, dk), torch.randn(heads) if sinks else None
    visible = Visible(table, sequences, firsts, ends, torch.device("cpu"))
    got = paged_attention(q, keys, values, visible, 0.3, softcap, sink)
    for t, h in itertools.product(range(5), range(heads)):
        slots, own = table[sequences[t], firsts[t] : ends[t]], h * kv_heads // heads
        logits = keys[slots, own] @ q[t, h] * 0.3
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        weights = torch.cat([logits, sink[h, None]]).softmax(0)[:-1] if sinks else logits.softmax(0)
        torch.testing.assert_close(got[t, h], weights @ values[slots, own])
