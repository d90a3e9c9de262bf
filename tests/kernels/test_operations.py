"""Each operation against PyTorch's own, on both implementations."""

import pytest
import torch
from torch.nn import functional as F

from k3.kernels import native
from k3.kernels.attention import attention, reference
from k3.kernels.attn_res import attn_res
from k3.kernels.carry import Carry
from k3.kernels.head import head_log_probs, head_loss, log_probs
from k3.kernels.matmul import batched, grouped_linear, linear
from k3.kernels.rms_norm import rms_norm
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
    lengths = [1, 2, 9, 1, 4]
    agree(
        lambda x, w: short_conv(x, w, offsets(lengths)),
        lambda x, w: convolved(x, w, lengths),
        torch.randn(17, 21),
        torch.randn(21, 4),
    )


def test_convolution_in_fragments_of_one_or_two_tokens():
    torch.manual_seed(0)
    x, w, carry = (
        torch.randn(11, 21),
        torch.randn(21, 4),
        Carry(torch.zeros(2, 3, 21), torch.tensor([1])),
    )
    parts = [short_conv(p, w, offsets([len(p)]), carry) for p in x.split([1, 2, 5, 1, 2])]
    torch.testing.assert_close(torch.cat(parts), convolved(x, w, [11]))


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


def test_attention_its_log_sum_exp_and_its_largest_logits(agree, monkeypatch):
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
    torch.testing.assert_close(attention(q, k, v, offsets(lengths))[2], logits(q, k).amax((1, 2)))


def test_the_chunked_head_equals_cross_entropy_and_holds_part_of_the_logits(agree):
    targets, rows_held = torch.randint(3000, (600,)), []

    def loss(logits, rows):
        rows_held.append(len(logits))
        return -log_probs(logits, targets[rows]).sum()

    hidden, weight = torch.randn(600, 8), torch.randn(3000, 8)
    agree(
        lambda h, w: head_loss(h, w, loss),
        lambda h, w: F.cross_entropy(h @ w.T, targets, reduction="sum"),
        hidden,
        weight,
    )
    assert max(rows_held) < 600
    expected = (hidden @ weight.T / 0.7).log_softmax(-1)[range(600), targets]
    torch.testing.assert_close(head_log_probs(hidden, weight, targets, 0.7), expected)


def test_a_missing_compiler_is_reported(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="Install g"):
        assert native.library.__wrapped__() is None


def test_attention_stays_in_fp32_under_autocast():
    q, k, v = torch.randn(3, 20, 2, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = attention(q, k, v, offsets([20]))
    torch.testing.assert_close(mixed, attention(q, k, v, offsets([20])))
