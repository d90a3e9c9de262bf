import math

import pytest
import torch

from k3.config.model import MoEConfig
from k3.config.optimizer import OptimizerConfig
from k3.kernels.newton_schulz import orthogonalize
from k3.model.balance import QuantileBalancer, qk_clip
from k3.model.moe import BINS, Router
from k3.records.batch import offsets
from k3.train.muon import Muon, learning_rate


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_newton_schulz_keeps_singular_vectors_and_levels_the_values(kernels, shape):
    x = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    inner = u.mT @ orthogonalize(x) @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.6
    assert values.max() < 1.25


@pytest.mark.parametrize("rank", [1, 64])
def test_an_idle_experts_momentum_fades_out_as_it_decays_to_nothing(kernels, rank):
    left, right = torch.randn(2, 64, rank, generator=torch.Generator().manual_seed(0))
    momenta = left @ right.T * 0.5 ** torch.arange(160.0)[:, None, None]
    updates = orthogonalize(momenta)
    assert updates.isfinite().all()
    sizes = torch.linalg.matrix_norm(updates, ord=2)
    assert sizes[:30].min() > 0.6 and sizes.max() < 1.25 and sizes[80:].max() < 1e-3


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("layers.0.mlp.up_proj.weight", [48]),
        ("layers.0.self_attn.k_proj.weight", [16, 16]),
        ("layers.3.self_attn.q_b_proj.weight", [12, 12]),
        ("layers.3.self_attn.kv_b_proj.weight", [8, 12, 8, 12]),
        ("layers.1.block_sparse_moe.experts.w1.weight", [32] * 6),
    ],
)
def test_muon_equals_pytorchs_run_on_each_head_alone(tiny, name, rows):
    model = tiny()
    parameter, ours = model.get_parameter(name), Muon(model, OptimizerConfig(lr=1))
    start = parameter.detach().flatten(0, -2).clone()
    blocks = [block.clone().requires_grad_() for block in start.split(rows)]
    peer = torch.optim.Muon(blocks, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for _ in range(3):
        # Heads whose gradients differ greatly in size tell per-head Muon from the plain one.
        for index, block in enumerate(blocks):
            block.grad = torch.randn_like(block) * 10**index
        parameter.grad = torch.cat([block.grad for block in blocks]).view(parameter.shape)
        ours.step(0.02)
        peer.step()
    expected = torch.cat(blocks) - start
    # PyTorch's iterates in bf16.
    assert (parameter.flatten(0, -2) - start - expected).norm() < 0.04 * expected.norm()


def test_tables_and_vectors_take_adamw_and_idle_weights_stand_still(tiny):
    model = tiny()
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    decays = {"lm_head.weight": 0.1, "embed_tokens.weight": 0.1, "norm.weight": 0}
    for name in decays:
        model.get_parameter(name).grad = torch.full_like(before[name], -3)
    Muon(model, OptimizerConfig(lr=1)).step(0.01)
    for name, p in model.named_parameters():
        moved = before[name] * (1 - 0.01 * decays[name]) + 0.01 if name in decays else before[name]
        torch.testing.assert_close(p.detach(), moved)


def test_qk_clip_brings_a_head_to_the_threshold_and_spares_the_others(tiny):
    mla = tiny().layers[3].self_attn
    x = torch.randn(30, 32, generator=torch.Generator().manual_seed(0))
    mla.q_b_proj.weight.data[:12] *= 500
    shared, values = mla.kv_a_proj_with_mqa.weight.clone(), mla.kv_b_proj.weight[8:20].clone()
    before = mla(x, offsets([30]))[1]
    assert before[0] > 100 > before[1]
    qk_clip(mla, before, 100)
    torch.testing.assert_close(mla(x, offsets([30]))[1], torch.tensor([100, before[1]]))
    assert torch.equal(mla.kv_a_proj_with_mqa.weight, shared)
    assert torch.equal(mla.kv_b_proj.weight[8:20], values)


@pytest.fixture
def skewed():
    """A router whose scores are its input's sigmoid, and tokens that favour the last experts."""
    router = Router(8, MoEConfig(experts=8, chosen=2, shared=0, hidden=32, latent=None))
    router.weight.data, router.balancing = torch.eye(8), True
    noise = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(0))
    return router, noise + torch.linspace(-1.5, 1.5, 8)


def test_the_histogram_gives_the_exact_quantile_to_within_a_bin(skewed):
    router, x = skewed
    scores = x.sigmoid()
    exact = -(scores - scores.topk(3).values[:, -1:]).quantile(1 - 2 / 8, dim=0)
    QuantileBalancer().update(router, router(x[:7000]).histogram + router(x[7000:]).histogram)
    assert (router.e_score_correction_bias - (exact - exact.mean())).abs().max() <= 2 / BINS


def test_quantile_balancing_levels_the_loads(skewed):
    router, x = skewed
    assert router(x).loads.max() > 2 * 5000
    for _ in range(8):
        QuantileBalancer().update(router, router(x).histogram)
    # An expert with too few tokens is often the cut-off itself, and gains only as the others yield.
    assert router(x).loads.max() < 1.02 * 5000
    assert router(x).loads.min() > 0.9 * 5000


def test_the_schedule_warms_up_for_one_percent_then_follows_a_cosine():
    rates = [learning_rate(OptimizerConfig(lr=2), step, 1000) for step in range(1000)]
    assert rates[:10] == pytest.approx([0.2 * (i + 1) for i in range(10)])
    assert rates[10 + 330] == pytest.approx(0.2 + 0.9 * (1 + math.cos(math.pi / 3)))
    assert rates[-1] == pytest.approx(0.2, abs=1e-4)
