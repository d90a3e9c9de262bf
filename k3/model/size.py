"""How large a model is, without allocating it."""

from dataclasses import dataclass

import torch
from torch import nn

from k3.config.model import ModelConfig
from k3.model.k3 import K3
from k3.model.moe import Experts


@dataclass(frozen=True)
class Size:
    config: ModelConfig
    total: int
    """The text model, without the MTP layer."""
    active: int
    """Those of `total` that a token uses: the head counts, the embedding table does not."""
    mtp: int
    vision: int

    def flops_per_token(self, context: int) -> float:
        """Of the text model's forward and backward pass, on sequences of this length."""
        c = self.config
        mla_layers = sum(map(c.uses_mla, range(c.layers)))
        mla = c.mla.heads * (c.mla.key_dim + c.mla.shared_key_dim + c.mla.value_dim) * context / 2
        kda = 0 if c.attention else c.kda.heads * 3 * c.kda.head_dim**2
        return 6 * (self.active + mla_layers * mla + (c.layers - mla_layers) * kda)


def measure(config: ModelConfig) -> Size:
    def count(*modules: nn.Module | None) -> int:
        return sum(t.numel() for m in modules if m for t in m.state_dict().values())

    with torch.device("meta"):
        model = K3(config)
    mtp = count(model.mtp)
    vision = count(model.vision_tower, model.mm_projector) if config.vision else 0
    total = count(model) - mtp - vision
    routed = count(*(m for m in model.layers.modules() if isinstance(m, Experts)))
    idle = routed - routed * config.moe.chosen // config.moe.experts
    return Size(config, total, total - idle - count(model.embed_tokens), mtp, vision)
