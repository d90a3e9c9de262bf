"""The multi-token prediction layer, which becomes the EAGLE-3 draft."""

import torch
from torch import Tensor, nn

from k3.config.model import ModelConfig
from k3.model.basic import Linear, RMSNorm
from k3.model.cache import Window
from k3.model.layer import Depth, Layer, Signals
from k3.model.mla import Unrolled

Taps = tuple[Tensor, Tensor, Tensor]
"""A low, a middle and the final feature of the target; each [tokens, width]."""


class MTP(Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.layers)
        width, eps = config.width, config.norm_eps
        self.enorm, self.hnorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(width, eps)})
        self.fuse: Linear | None = None

    def add_fusion(self) -> None:
        """Starts as [0 0 I], so that the draft starts as the pretrained layer."""
        identity = torch.eye(len(self.hnorm.weight), device=self.hnorm.weight.device)
        self.fuse = Linear(3 * len(identity), len(identity))
        self.fuse.weight = nn.Parameter(nn.functional.pad(identity, (2 * len(identity), 0)))

    def features(self, taps: Taps) -> Tensor:
        return taps[-1] if self.fuse is None else self.fuse(torch.cat(taps, -1)).float()

    def predict(
        self,
        features: Tensor,
        embeddings: Tensor,
        cu_seqlens: Tensor,
        past: Window | Unrolled | None = None,
    ) -> tuple[Tensor, Tensor, Signals]:
        """From position t's features and token t + 1's embedding, a guess at token t + 2.

        Returns the head's input, and the features with which to take a further step.
        """
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(features)], -1))
        depth, signals = self(Depth((), x.float()), cu_seqlens, past)
        return self.shared_head["norm"](depth.running), depth.running, signals
