"""KDA and AttnRes against the references of `fla-core`, whose kernels the official code calls."""

import pytest
import torch
from torch.nn import functional as F

from k3.config.model import KDAConfig
from k3.model.attention import KDA
from k3.model.basic import Linear, RMSNorm
from k3.model.initialize import initialize
from k3.model.layer import Depth
from k3.records.batch import offsets

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


@pytest.fixture(autouse=True)
def seeded(kernels):
    torch.manual_seed(0)


def assert_values_and_gradients_agree(ours, theirs, inputs):
    print(f"largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs)
    direction = torch.randn_like(ours)
    gradients = [torch.autograd.grad(y, inputs, direction) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bound", [-5.0, None])
def test_kda_layer(bound):
    from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
    from fla.ops.kda.naive import naive_recurrent_kda

    layer = KDA(24, KDAConfig(heads=2, head_dim=16, gate_bound=bound), eps=1e-5)
    initialize(layer, 0)
    layer.A_log.data.normal_()
    layer.dt_bias.data.normal_(-2, 4)
    x = torch.randn(50, 24, requires_grad=True)

    def heads(values):
        return values.reshape(1, 50, 2, -1)

    def convolved(projection, convolution):
        padded = F.pad(projection(x).T, (3, 0))
        return heads(F.silu(F.conv1d(padded, convolution.weight, groups=32)).T)

    def unit(values):
        return values * (values.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    gate = naive_kda_gate if bound is None else naive_kda_lowerbound_gate
    o, _ = naive_recurrent_kda(
        q=unit(convolved(layer.q_proj, layer.q_conv1d)),
        k=unit(convolved(layer.k_proj, layer.k_conv1d)),
        v=convolved(layer.v_proj, layer.v_conv1d),
        g=gate(heads(layer.f_b_proj(layer.f_a_proj(x))), layer.A_log, layer.dt_bias),
        beta=layer.b_proj(x).sigmoid()[None],
    )
    o = F.rms_norm(o, [16], layer.o_norm.weight, 1e-5) * heads(layer.g_proj(x)).sigmoid()
    theirs = layer.o_proj(o.view(50, 32))
    assert_values_and_gradients_agree(layer(x, offsets([50])), theirs, [x, *layer.parameters()])


def test_attn_res():
    from fla.ops.attnres.naive import naive_attnres

    sources = [(torch.randn(9, 24) * size).requires_grad_() for size in (0.1, 1, 3, 0.5)]
    norm, query = RMSNorm(24, 1e-5), Linear(24, 1)
    norm.weight.data.normal_(1, 0.3)
    query.weight.data.normal_(0, 0.3)
    ours = Depth(tuple(sources[:-1]), sources[-1]).mix(norm, query)
    theirs = naive_attnres(query.weight[0], sources, norm.weight, rms_eps=1e-5)
    assert_values_and_gradients_agree(ours, theirs, [*sources, norm.weight, query.weight])
