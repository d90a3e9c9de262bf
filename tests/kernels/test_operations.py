"""Each operation against PyTorch's own, on every implementation."""

import pytest
import torch
from torch.nn import functional as F

from k3.kernels.attention import attention, latent_attention, reference
from k3.kernels.attn_res import attn_res
from k3.kernels.carry import Carry
from k3.kernels.head import head_log_probs, head_loss, log_acceptance, log_probs
from k3.kernels.matmul import batched, grouped_linear, linear, linears
from k3.kernels.mx import reference as mx_reference
from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.newton_schulz import orthogonalize
from k3.kernels.pairs import gather, sort_pairs, spread
from k3.kernels.rms_norm import rms_norm
from k3.kernels.route import BINS, route
from k3.kernels.short_conv import short_conv
from k3.kernels.situ_glu import situ_glu
from k3.records.batch import offsets

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 13, 5), (300, 130, 70), (65, 260, 600)])
def test_linear(agree, shape):
    m, k, n = shape
    agree(linear, F.linear, torch.randn(m, k), torch.randn(n, k))


def test_grouped_linear_with_an_expert_that_has_no_tokens(agree):
    sizes = [5, 0, 140, 1]
    group = torch.repeat_interleave(torch.tensor(sizes))
    agree(
        lambda x, w: grouped_linear(x, w, offsets(sizes)),
        lambda x, w: torch.einsum("ti,toi->to", x, w[group]),
        torch.randn(146, 64),
        torch.randn(4, 96, 64),
    )


def test_batched_takes_transposed_operands():
    a = torch.randn(3, 17, 40, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(batched(a.mT, a), a.mT @ a)


def convolved(x, w, lengths):
    parts = (
        F.conv1d(F.pad(part.T, (3, 0)), w[:, None], groups=len(w)) for part in x.split(lengths)
    )
    return F.silu(torch.cat([part.T for part in parts]))


def test_convolution_of_documents_as_short_as_one_token(agree):
    lengths = [1, 2, 70, 1, 4]
    agree(
        lambda x, w: short_conv(x, w, offsets(lengths)),
        lambda x, w: convolved(x, w, lengths),
        torch.randn(78, 70),
        torch.randn(70, 4),
    )


def test_convolution_in_fragments_of_one_or_two_tokens(device):
    torch.manual_seed(0)
    x, w = torch.randn(11, 21), torch.randn(21, 4)
    carry = Carry(torch.zeros(2, 3, 21, device=device), torch.tensor([1]))
    parts = [
        short_conv(part, w.to(device), offsets([len(part)]), carry)
        for part in x.to(device).split([1, 2, 5, 1, 2])
    ]
    torch.testing.assert_close(torch.cat(parts).cpu(), convolved(x, w, [11]))
    assert not carry.buffer[0].any()


def test_rms_norm_with_and_without_a_gate(agree):
    x, w = torch.randn(150, 3, 20), torch.randn(20)
    agree(lambda x, w: rms_norm(x, w, 1e-5), lambda x, w: F.rms_norm(x, [20], w, 1e-5), x, w)
    agree(
        lambda x, w, g: rms_norm(x, w, 1e-5, g),
        lambda x, w, g: F.rms_norm(x, [20], w, 1e-5) * g.sigmoid(),
        x,
        w,
        torch.randn_like(x),
    )


def test_attn_res_is_attention_over_depth(agree):
    def as_attention(w, *sources):
        values = torch.stack(sources, 1)
        keys, query = F.rms_norm(values, [24], eps=1e-5), w.expand(len(values), 1, 24)
        return F.scaled_dot_product_attention(query, keys, values, scale=1)[:, 0]

    sources = [torch.randn(130, 24) * scale for scale in (0.1, 1, 5)]
    agree(lambda w, *s: attn_res(s, w, 1e-5), as_attention, torch.randn(24) / 3, *sources)


@pytest.mark.parametrize("scale", [1e-3, 1, 200])
def test_situ_glu_from_tiny_to_saturated_inputs(agree, scale):
    def formula(gate, up):
        gate, up = gate.double(), up.double()
        return (4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()).float()

    gate, up = torch.randn(2, 70, 33) * scale
    agree(lambda g, u: situ_glu(g, u, 4, 25), formula, gate, up)


def test_attention_its_log_sum_exp_and_its_largest_logits(agree, device, monkeypatch):
    monkeypatch.setattr(reference, "QUERIES", 64)
    lengths = [1, 150, 7]
    document = torch.repeat_interleave(torch.tensor(lengths))
    visible = (document[:, None] == document).tril()

    def logits(q, k):
        return torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf)

    def masked(q, k, v):
        heads = (x.transpose(0, 1) for x in (q, k, v))
        o = F.scaled_dot_product_attention(*heads, attn_mask=visible, scale=1)
        return o.transpose(0, 1), logits(q, k).logsumexp(-1).T

    q, k, v = torch.randn(158, 3, 12), torch.randn(158, 3, 12), torch.randn(158, 3, 10)
    agree(lambda *x: attention(*x, offsets(lengths))[:2], masked, q, k, v)
    largest = attention(*(x.to(device) for x in (q, k, v)), offsets(lengths))[2]
    torch.testing.assert_close(largest.cpu(), logits(q, k).amax((1, 2)))


@pytest.mark.parametrize("causal", [True, False])
def test_attention_over_other_keys_some_of_them_none(agree, monkeypatch, causal):
    monkeypatch.setattr(reference, "QUERIES", 32)
    queries, keys = [70, 3, 0, 9, 40], [75, 0, 5, 4, 2]
    shapes = zip(queries, keys, strict=True)
    visible = torch.block_diag(
        *(torch.ones(m, n).tril(n - m if causal else n) for m, n in shapes)
    ).bool()
    sees = visible.any(1)

    def ours(*inputs):
        o, lse, _ = attention(*inputs, offsets(queries), offsets(keys), causal=causal)
        assert (lse[~sees] == -torch.inf).all() and not o[~sees].any()
        return o[sees], lse[sees]

    def masked(q, k, v):
        logits = torch.einsum("qhd,khd->qhk", q[sees], k)
        logits = logits.masked_fill(~visible[sees, None], -torch.inf)
        return torch.einsum("qhk,khd->qhd", logits.softmax(-1), v), logits.logsumexp(-1)

    agree(ours, masked, torch.randn(122, 2, 48) / 7, torch.randn(86, 2, 48), torch.randn(86, 2, 20))


def test_latent_attention_reads_each_sequence_from_its_own_slots(device):
    torch.manual_seed(0)
    lengths, starts, past = [1, 3], torch.tensor([50, 2]), torch.tensor([40, 0])
    q, latents = torch.randn(4, 18, 32) / 5, torch.full((100, 32), torch.nan)
    latents[2:5], latents[50:91] = torch.randn(3, 32), torch.randn(41, 32)
    o = latent_attention(q.to(device), latents.to(device), 20, offsets(lengths), starts, past)
    for token, seen in enumerate([latents[50:91], latents[2:3], latents[2:4], latents[2:5]]):
        torch.testing.assert_close(o[token].cpu(), (q[token] @ seen.T).softmax(-1) @ seen[:, :20])


def test_the_chunked_head_equals_cross_entropy_and_holds_part_of_the_logits(agree, device):
    targets, rows_held = torch.randint(1100, (530,)), []

    def loss(logits, rows):
        rows_held.append(len(logits))
        return -log_probs(logits, targets[rows].to(device)).sum()

    hidden, weight = torch.randn(530, 8), torch.randn(1100, 8)
    agree(
        lambda h, w: head_loss(h, w, loss),
        lambda h, w: F.cross_entropy(h @ w.T, targets, reduction="sum"),
        hidden,
        weight,
    )
    assert device != "cpu" or max(rows_held) < 530
    expected = (hidden[:9] @ weight.T / 0.7).log_softmax(-1)[range(9), targets[:9]]
    scores = head_log_probs(*(x.to(device) for x in (hidden[:9], weight, targets[:9])), 0.7)
    torch.testing.assert_close(scores.cpu(), expected)


def test_log_probs_at_a_temperature_over_a_large_vocabulary(agree, device):
    targets = torch.tensor([0, 8999, 8192, 17])
    agree(
        lambda x: log_probs(x, targets.to(device), 0.6),
        lambda x: (x / 0.6).log_softmax(-1)[range(4), targets],
        4 * torch.randn(4, 9000),
    )


def test_the_acceptance_rate_is_one_less_the_total_variation(agree, device):
    target = 2 * torch.randn(5, 9000)
    agree(
        lambda x: log_acceptance(x, target.to(device)),
        lambda x: (
            (1 - (x.double().softmax(-1) - target.double().softmax(-1)).abs().sum(-1) / 2)
            .log()
            .float()
        ),
        target + torch.randn(5, 9000),
    )


def test_several_projections_add_up_their_inputs_gradient(agree):
    x, weights = torch.randn(40, 24), [torch.randn(n, 24) for n in (70, 3, 24)]
    agree(lambda x, *w: tuple(linears(x, w)), lambda x, *w: tuple(x @ m.T for m in w), x, *weights)


@pytest.mark.parametrize(("experts", "chosen"), [(6, 2), (40, 7)])
def test_routing_its_loads_and_its_histogram(device, experts, chosen):
    torch.manual_seed(0)
    scores, bias = torch.rand(150, experts), torch.randn(experts) / 5
    got = route(scores.to(device), bias.to(device), chosen, histogram=True)
    best, order = (scores + bias).sort(descending=True)
    assert torch.equal(got[0].cpu(), order[:, :chosen])
    assert torch.equal(got[1].cpu(), F.one_hot(order[:, :chosen], experts).sum((0, 1)))
    span = (float(bias.min()) - 1, float(bias.max()) + 1)
    counts = torch.stack([m.histc(BINS, *span) for m in best[:, chosen] - scores.T])
    # A margin on the edge between two bins may fall into either.
    assert (got[2].cpu().cumsum(1) - counts.cumsum(1)).abs().sum() <= 2
    assert (got[2].sum(1) == 150).all()


def test_pairs_go_to_their_experts_and_come_back_weighted(agree, device):
    experts = torch.rand(70, 5).topk(3).indices + 1
    loads, factors = experts.flatten().bincount(), torch.randn(6, 1)

    def ours(x, weights):
        slots, starts = sort_pairs(experts.to(device), loads.to(device))
        y = spread(x, slots) * factors.to(device).repeat_interleave(starts.diff(), 0)
        return gather(y, slots, weights)

    def direct(x, weights):
        return x * (factors[experts, 0] * weights).sum(1, keepdim=True)

    agree(ours, direct, torch.randn(70, 40), torch.rand(70, 3))


@pytest.mark.parametrize(
    ("rounding", "element"), [(round_mxfp4, mx_reference.E2M1), (round_mxfp8, mx_reference.E4M3)]
)
def test_mx_rounding_has_the_references_bits_at_every_scale(device, rounding, element):
    torch.manual_seed(0)
    x = torch.cat([torch.randn(200, 64), torch.randint(-28, 29, (50, 64)) / 4, torch.zeros(1, 64)])
    x *= torch.randint(-110, 110, (251, 1)).float().exp2()
    expected = mx_reference.round_mx(x, element)
    assert torch.equal(rounding(x.to(device)).cpu().view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("shape", [(5, 5), (32, 128), (200, 70), (130, 140), (1, 9)])
def test_newton_schulz_applies_its_polynomial_to_the_singular_values(device, shape):
    torch.manual_seed(0)
    x = torch.randn(3, *shape) * torch.logspace(0, -3, shape[1])
    x[2] = 0
    u, s, vh = torch.linalg.svd(x[:2].double(), full_matrices=False)
    s /= s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    got, expected = orthogonalize(x.to(device)).cpu(), (u * s[:, None]) @ vh
    assert (got[:2] - expected).norm() < 5e-5 * expected.norm()
    assert not got[2].any()


def test_attention_stays_in_fp32_under_autocast_on_a_cpu(implementation):
    if implementation == "triton":
        pytest.skip("Triton's multiplies in bf16, and sums in fp32")
    q, k, v = torch.randn(3, 20, 2, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = attention(q, k, v, offsets([20]))
    torch.testing.assert_close(mixed, attention(q, k, v, offsets([20])))
