import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from k3.config.model import ModelConfig
from k3.model import K3
from k3.model.initialize import initialize

SHAPE = {
    "vocab_size": 300,
    "width": 32,
    "layers": 3,
    "dense_hidden": 48,
    "block_size": 2,
    "kda": {"heads": 2, "head_dim": 16},
    "mla": {"heads": 2, "kv_rank": 16, "key_dim": 8, "shared_key_dim": 4, "value_dim": 8},
    "moe": {"experts": 4, "chosen": 2, "shared": 1, "hidden": 64, "latent": 32},
}
VISION = {"layers": 1, "width": 8, "heads": 1, "qkv_width": 8, "hidden": 8, "positions": (2, 3)}


@pytest.fixture
def build():
    """A small model in which no tensor keeps a telltale initial value."""

    def build(*, sighted=False, **changes):
        model = K3(ModelConfig(**SHAPE | {"vision": VISION if sighted else None} | changes))
        initialize(model, 0)
        generator = torch.Generator().manual_seed(0)
        for tensor in model.state_dict().values():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
        return model.eval()

    return build


@pytest.fixture
def tokens():
    return torch.randint(0, 44, (2, 21), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def edit():
    """Rewrites a JSON or safetensors file after `change` has altered its content in place."""

    def edit(path, change):
        if path.suffix == ".json":
            change(content := json.loads(path.read_text()))
            path.write_text(json.dumps(content))
        else:
            change(content := {name: t.clone() for name, t in load_file(path).items()})
            save_file(content, path)

    return edit
