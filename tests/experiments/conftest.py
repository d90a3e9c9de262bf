import sys

import pytest

OWN_CODE = '''
import torch
from torch import nn

from k3.model.basic import positions
from k3.train import Loss
from k3.train.next_token import cross_entropy


class Shift(nn.Module):
    """Mixes each token with the one before it."""

    def __init__(self, config):
        super().__init__()
        self.mix = nn.Linear(2 * config.width, config.width)

    def forward(self, x, cu_seqlens, window):
        before = x.roll(1, 0) * (positions(cu_seqlens, 0) > 0)[:, None]
        return self.mix(torch.cat([x, before], -1))


class Squared(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.width, config.dense_hidden, bias=False)
        self.down = nn.Linear(config.dense_hidden, config.width, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu().square())


class Whitened(torch.optim.Optimizer):
    """Keeps a number, a scalar, a tensor of the weight's shape and one of another."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                s = self.state[p]
                s["step"] = s.get("step", 0) + 1
                s["size"] = s.get("size", 0) + p.grad.norm()
                s["sum"] = s.get("sum", 0) + p.grad
                s["columns"] = s.get("columns", 0) + p.grad.square().sum(-2, keepdim=True)
                p -= group["lr"] * s["sum"] / (s["columns"].sqrt() + s["size"] + 1e-6) / s["step"]


def doubled(model, batch):
    output = model(batch)
    nats = cross_entropy(model, output.hidden, batch.targets, batch.weights)
    return Loss(2 * nats, batch.weights.sum(), output.signals, {"plain_loss": nats})
'''


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A researcher's module, `lab`."""
    file = tmp_path / "code" / "lab.py"
    file.parent.mkdir()
    file.write_text(OWN_CODE)
    monkeypatch.syspath_prepend(file.parent)
    yield file
    sys.modules.pop("lab", None)
