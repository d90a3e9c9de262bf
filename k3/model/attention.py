"""Kimi Delta Attention, and gated multi-head latent attention."""

import torch
from torch import Tensor, nn

from k3.config.model import KDAConfig, MLAConfig
from k3.kernels.attention import attention, latent_attention
from k3.kernels.kda import DecayGate, kda
from k3.kernels.matmul import batched, cast_once
from k3.kernels.short_conv import short_conv
from k3.model.basic import Linear, RMSNorm, positions, project, rotate, turns
from k3.model.cache import Window
from k3.model.prefixes import SharedPrefixes

LATENT_EPS = 1e-6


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
    def gate(self) -> DecayGate:
        return DecayGate(self.A_log, self.dt_bias, self.config.gate_bound)

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, window: Window | SharedPrefixes | None = None
    ) -> Tensor:
        """x: [tokens, width] -> [tokens, width]."""
        c = self.config
        opening = self.g_proj if c.full_rank_gate else self.g_a_proj
        q, k, v, z, beta, output_gate = project(
            x, self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, self.b_proj, opening
        )
        inputs = (q, k, v, self.f_b_proj(z).view(-1, c.heads, c.head_dim), beta.float().sigmoid())
        if isinstance(window, SharedPrefixes):
            o = window.keep(self.recur(tuple(map(window.expand, inputs)), window.cu_seqlens, None))
        else:
            o = self.recur(inputs, cu_seqlens, window)
        if isinstance(window, Window) and window.tentative:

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


class Unrolled:
    """Keys and values of a draft that runs on its own outputs, from every position at once.

    A query sees the first step's keys up to its own position, as it would in the cache, and of
    the later steps only those that started from that position.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[Tensor, Tensor]] = []

    def attend(
        self, mla: "MLA", q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.steps.append((k, v))
        first, *later = self.steps
        o, lse, largest = mla.attend(q, *first, cu_seqlens)
        logits = torch.stack([lse, *((q * key).sum(-1) for key, _ in later)])
        values = torch.stack([o, *(value for _, value in later)])
        return (logits.softmax(0)[..., None] * values).sum(0), logits.logsumexp(0), largest


def _places(cu_seqlens: Tensor, past: Window | Unrolled | SharedPrefixes | None) -> Tensor:
    if isinstance(past, SharedPrefixes):
        return past.keep(positions(past.cu_seqlens, 0))
    first = past.past if isinstance(past, Window) else len(past.steps) if past else 0
    return positions(cu_seqlens, first)


class MLA(nn.Module):
    """Gated multi-head latent attention, which in K3 has no position encoding."""

    def __init__(self, width: int, config: MLAConfig) -> None:
        super().__init__()
        self.config = config
        heads, queries = config.heads, config.heads * (config.key_dim + config.shared_key_dim)
        if config.q_rank is None:
            self.q_proj = Linear(width, queries)
        else:
            self.q_a_proj = Linear(width, config.q_rank)
            self.q_a_layernorm = RMSNorm(config.q_rank, LATENT_EPS)
            self.q_b_proj = Linear(config.q_rank, queries)
        self.kv_a_proj_with_mqa = Linear(width, config.kv_rank + config.shared_key_dim)
        self.kv_a_layernorm = RMSNorm(config.kv_rank, LATENT_EPS)
        self.kv_b_proj = Linear(config.kv_rank, heads * (config.key_dim + config.value_dim))
        if config.output_gate:
            self.g_proj = Linear(width, heads * config.value_dim)
        self.o_proj = Linear(heads * config.value_dim, width)

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, past: Window | Unrolled | SharedPrefixes | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """x: [tokens, width] -> the output, and without a cache each head's largest logit."""
        c = self.config
        querying = self.q_a_proj if c.q_rank else self.q_proj
        gating = [self.g_proj] if c.output_gate else []
        q, kv, *gate = project(x, querying, self.kv_a_proj_with_mqa, *gating)
        if c.q_rank:
            q = self.q_b_proj(self.q_a_layernorm(q))
        size = c.key_dim + c.shared_key_dim
        q = q.view(-1, c.heads, size) * size**-0.5
        latent, shared_key = kv.split_with_sizes([c.kv_rank, c.shared_key_dim], -1)
        latent = self.kv_a_layernorm(latent)
        if c.rope_base:
            by = turns(_places(cu_seqlens, past), c.shared_key_dim, c.rope_base)
            q = torch.cat([q[..., : c.key_dim], rotate(q[..., c.key_dim :], by[:, None])], -1)
            shared_key = rotate(shared_key, by)

        if isinstance(past, Window):
            o, largest = self._in_latent_space(q, torch.cat([latent, shared_key], -1), past), None
        else:
            kv = self.kv_b_proj(latent).view(-1, c.heads, c.key_dim + c.value_dim)
            k, v = kv.split_with_sizes([c.key_dim, c.value_dim], -1)
            k = torch.cat([k, shared_key[:, None].expand(-1, c.heads, -1)], -1)
            if isinstance(past, SharedPrefixes):
                k, v = past.expand(k), past.expand(v)
                o, _, largest = attention(q, k, v, cu_seqlens, past.cu_seqlens)
            else:
                inputs = (q, k, v, cu_seqlens)
                o, _, largest = past.attend(self, *inputs) if past else self.attend(*inputs)
        o = o.flatten(1)
        return self.o_proj(o * gate[0].sigmoid() if gate else o), largest

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All that looks across tokens in training."""
        return attention(q, k, v, cu_seqlens)

    def _in_latent_space(self, q: Tensor, latents: Tensor, window: Window) -> Tensor:
        """Moves `kv_b_proj` to the query and to the output, so that the cache is never expanded."""
        c = self.config
        up = cast_once(self.kv_b_proj.matrix()).view(c.heads, -1, c.kv_rank)
        own = batched(q[..., : c.key_dim].transpose(0, 1), up[:, : c.key_dim]).transpose(0, 1)
        q = torch.cat([own, q[..., c.key_dim :]], -1)
        history = window.append(self, latents)
        o = latent_attention(q, history, c.kv_rank, window.cu_seqlens, window.starts, window.past)
        return batched(o.transpose(0, 1), up[:, c.key_dim :].mT).transpose(0, 1)
