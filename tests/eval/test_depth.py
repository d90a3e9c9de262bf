import numpy as np
import pytest
import torch

from k3.eval.text import depth_weights
from k3.model import layer
from k3.records.batch import Batch, Example

EXAMPLES = [Example(np.random.default_rng(n).integers(0, 300, n)) for n in (9, 20)]


def test_the_weights_are_those_with_which_the_model_really_mixed(tiny, monkeypatch):
    model, solved, real = tiny(), [], layer.attn_res

    def watched(sources, w, eps):
        """Recovers each token's weights from the kernel's output, by least squares."""
        mixed = real(sources, w, eps)
        fit = torch.linalg.lstsq(torch.stack(sources, -1).double(), mixed[..., None].double())
        solved.append(fit.solution[..., 0].mean(0).tolist())
        return mixed

    mixes = depth_weights(model, EXAMPLES)
    monkeypatch.setattr(layer, "attn_res", watched)
    with model.frozen():
        model(Batch.pack(EXAMPLES))
    assert [mixes[i].reader for i in (0, 1, -1)] == ["1 attention", "1 MLP", "head"]
    for mix, expected in zip(mixes, [[1.0], *solved], strict=True):
        assert mix.weights == pytest.approx(expected, abs=1e-4)
    assert max(mixes[-1].weights) - min(mixes[-1].weights) > 0.01


def test_a_plain_residual_stream_has_none(tiny):
    assert depth_weights(tiny(block_size=None), EXAMPLES) == ()
