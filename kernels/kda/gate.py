"""From a gate's input to a token's log-decay."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


class DecayGate(NamedTuple):
    log_rate: Tensor
    """A: [heads]"""
    bias: Tensor
    """[heads · d_k]"""
    bound: float | None
    """g_min, from −5 to 0; None is Kimi Linear's unbounded gate."""

    def log_decay(self, z: Tensor) -> Tensor:
        """g = g_min · sigmoid(exp(A) · (z + bias)), or else −exp(A) · softplus(z + bias)."""
        rate, z = self.log_rate.exp()[:, None], z + self.bias.view(z.shape[1:])
        return -rate * F.softplus(z) if self.bound is None else self.bound * (rate * z).sigmoid()
