"""Kimi Delta Attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from k3.config.model import KDAConfig
from k3.kernels.kda import kda
from k3.kernels.short_conv import short_conv
from k3.model.basic import Linear, RMSNorm
from k3.model.cache import Window


class ShortConv(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))

    def forward(self, x: Tensor, cu_seqlens: Tensor, window: Window | None) -> Tensor:
        channels, _, taps = self.weight.shape
        carry = window.carry(self, taps - 1, channels) if window else None
        return short_conv(x, self.weight[:, 0], cu_seqlens, carry)


class KDA(nn.Module):
    def __init__(self, width: int, config: KDAConfig, eps: float) -> None:
        super().__init__()
        self.config = config
        inner = config.heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (Linear(width, inner) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConv(inner, config.conv_size) for _ in range(3)
        )
        self.f_a_proj = Linear(width, config.head_dim)
        self.f_b_proj = Linear(config.head_dim, inner)
        self.dt_bias = nn.Parameter(torch.empty(inner))
        self.A_log = nn.Parameter(torch.empty(config.heads))
        self.b_proj = Linear(width, config.heads)
        if config.full_rank_gate:
            self.g_proj = Linear(width, inner)
        else:
            self.g_a_proj = Linear(width, config.head_dim)
            self.g_b_proj = Linear(config.head_dim, inner)
        self.o_norm = RMSNorm(config.head_dim, eps)
        self.o_proj = Linear(inner, width)

    def forward(self, x: Tensor, cu_seqlens: Tensor, window: Window | None = None) -> Tensor:
        """x: [tokens, width] -> [tokens, width]."""
        beta = self.b_proj(x).float().sigmoid()
        inputs = (self.q_proj(x), self.k_proj(x), self.v_proj(x), self._log_decay(x), beta)
        o = self._recur(inputs, cu_seqlens, window)
        if window and window.tentative:

            def replay(again: Window, kept: Tensor) -> None:
                self._recur(tuple(value[kept] for value in inputs), again.cu_seqlens, again)

            window.replays.append(replay)
        gate = self.g_proj(x) if self.config.full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        y: Tensor = self.o_proj(self.o_norm(o, gate.view(o.shape)).flatten(1))
        return y

    def _log_decay(self, x: Tensor) -> Tensor:
        """g = g_min · sigmoid(exp(A) · z); Kimi Linear's is −exp(A) · softplus(z)."""
        z: Tensor = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).view(
            len(x), len(self.A_log), -1
        )
        rate, bound = self.A_log.exp()[:, None], self.config.gate_bound
        return -rate * F.softplus(z) if bound is None else bound * (rate * z).sigmoid()

    def _recur(
        self, inputs: tuple[Tensor, ...], cu_seqlens: Tensor, window: Window | None
    ) -> Tensor:
        q, k, v, g, beta = inputs
        _, heads, size = g.shape
        q = self.q_conv1d(q, cu_seqlens, window).view(g.shape)
        k = self.k_conv1d(k, cu_seqlens, window).view(g.shape)
        v = self.v_conv1d(v, cu_seqlens, window).view(g.shape)
        carry = window.carry(self, heads, size, size) if window else None
        return kda(q, k, v, g, beta, cu_seqlens, carry, bounded=self.config.gate_bound is not None)
