import pytest
import torch

from k3 import checkpoint
from k3.kernels.mx import round_mxfp4
from k3.model import Quantization, gptq
from k3.model.mx import MAGNITUDES
from tests.published import VOCABULARY


def problem(seed, matrices=2, inputs=160, tokens=400):
    """Correlated inputs of unequal sizes, and one massive activation."""
    generator = torch.Generator().manual_seed(seed)
    weights, x, mix, sizes = (
        torch.randn(matrices, *shape, generator=generator)
        for shape in ((24, inputs), (tokens, inputs), (inputs, inputs), (1, inputs))
    )
    x = x @ mix * (sizes / 2).exp()
    x[:, 0, 7] = 1e5
    return weights, x


def test_it_equals_solving_anew_after_each_column(monkeypatch):
    """Optimal Brain Quantization's update, in fp64 and with a search over all sixteen values."""
    monkeypatch.setattr(gptq, "_best_scales", lambda w, _: torch.full((*w.shape[:2], 5), 0.5))
    weights, x = problem(0)
    rounded = gptq.round_compensated(weights, x.mT @ x)
    values = 0.5 * torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], dtype=torch.float64)
    for ours, w, hessian in zip(rounded, weights.double(), (x.mT @ x).double(), strict=True):
        diagonal = hessian.diagonal()
        hessian = hessian + (gptq.DAMPING * diagonal.median() + 1e-4 * diagonal).diag()
        left = diagonal.argsort(descending=True).tolist()
        while left:
            inverse = hessian[left][:, left].inverse()[0]
            nearest = values[(w[:, left[0], None] - values).abs().argmin(1)]
            w[:, left] -= ((w[:, left[0]] - nearest) / inverse[0])[:, None] * inverse
            left.pop(0)
        # A near tie may fall either way, and the rest of its row with it.
        assert ((ours - w).abs().amax(1) < 1e-6).sum() >= len(w) - 1


@pytest.mark.parametrize("seed", range(3))
def test_the_result_is_mxfp4_and_nearer_in_its_outputs(seed):
    weights, x = problem(seed)
    weights[0, 0], weights[0, 1, :32] = 0, 1e-30
    rounded = gptq.round_compensated(weights, torch.stack([gptq.hessian(own) for own in x]))
    assert torch.equal(round_mxfp4(rounded), rounded)
    ours, plain = ((x[:, 1:] @ (q - weights).mT).norm() for q in (rounded, round_mxfp4(weights)))
    assert ours < 0.8 * plain


def test_an_expert_that_no_token_chose_is_rounded_no_worse_than_plainly():
    weights, _ = problem(0)
    rounded = gptq.round_compensated(weights, gptq.hessian(torch.zeros(0, 160)).expand(2, -1, -1))
    assert (rounded - weights).norm() <= (round_mxfp4(weights) - weights).norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granitemoe", "gpt_oss", "lfm2"])
def test_a_calibrated_model_is_on_the_grid_and_nearer_than_a_plainly_rounded_one(published, kind):
    generator = torch.Generator().manual_seed(0)
    text, held_out = torch.randint(VOCABULARY // 32, (2, 24, 40), generator=generator)
    model, plain = checkpoint.load(published(kind)), checkpoint.load(published(kind))
    with torch.no_grad():
        exact = model.logits(held_out)
        gptq.calibrate(model, [row[: 20 + i].tolist() for i, row in enumerate(text)])
        calibrated = model.logits(held_out)
        for each in (model, plain):
            each.quantize(Quantization(weights=True))
        assert torch.equal(model.logits(held_out), calibrated)
        ours, theirs = ((m.logits(held_out) - exact).norm(dim=-1).median() for m in (model, plain))
    assert ours < 0.85 * theirs
