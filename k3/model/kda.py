"""Kimi Delta Attention."""

import torch
from torch import Tensor, nn

from k3.config.model import KDAConfig
from k3.kernels.kda import Gate, kda
from k3.kernels.short_conv import short_conv
from k3.model.basic import Linear, RMSNorm, project
from k3.model.cache import Window


class ShortConv(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))

    def forward(self, x: Tensor, cu_seqlens: Tensor, window: Window | None) -> Tensor:
        weight = self.weight.squeeze(1)
        channels, taps = weight.shape
        carry = window.carry(self, taps - 1, channels) if window else None
        return short_conv(x, weight, cu_seqlens, carry)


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

    @property
    def gate(self) -> Gate:
        return Gate(self.A_log, self.dt_bias, self.config.gate_bound)

    def forward(self, x: Tensor, cu_seqlens: Tensor, window: Window | None = None) -> Tensor:
        """x: [tokens, width] -> [tokens, width]."""
        c = self.config
        opening = self.g_proj if c.full_rank_gate else self.g_a_proj
        q, k, v, z, beta, output_gate = project(
            x, self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, self.b_proj, opening
        )
        inputs = (q, k, v, self.f_b_proj(z).view(-1, c.heads, c.head_dim), beta.float().sigmoid())
        o = self.recur(inputs, cu_seqlens, window)
        if window and window.tentative:

            def replay(again: Window, kept: Tensor) -> None:
                self.recur(tuple(value[kept] for value in inputs), again.cu_seqlens, again)

            window.replays.append(replay)
        if not c.full_rank_gate:
            output_gate = self.g_b_proj(output_gate)
        y: Tensor = self.o_proj(self.o_norm(o, output_gate.view(o.shape)).flatten(1))
        return y

    def recur(
        self, inputs: tuple[Tensor, ...], cu_seqlens: Tensor, window: Window | None
    ) -> Tensor:
        """All that looks across tokens: the convolutions and the recurrence."""
        q, k, v, z, beta = inputs
        _, heads, size = z.shape
        q = self.q_conv1d(q, cu_seqlens, window).view(z.shape)
        k = self.k_conv1d(k, cu_seqlens, window).view(z.shape)
        v = self.v_conv1d(v, cu_seqlens, window).view(z.shape)
        carry = window.carry(self, heads, size, size) if window else None
        return kda(q, k, v, z, beta, self.gate, cu_seqlens, carry)
