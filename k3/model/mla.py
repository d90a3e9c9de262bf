"""Gated multi-head latent attention, without any position encoding."""

import torch
from torch import Tensor, nn

from k3.config.model import MLAConfig
from k3.kernels.attention import attention, latent_attention
from k3.kernels.matmul import batched
from k3.model.basic import Linear, RMSNorm, project
from k3.model.cache import Window
from k3.model.rotary import positions, rotate, turns

LATENT_EPS = 1e-6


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


class MLA(nn.Module):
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
        self, x: Tensor, cu_seqlens: Tensor, past: Window | Unrolled | None = None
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
            first = past.past if isinstance(past, Window) else len(past.steps) if past else 0
            by = turns(positions(cu_seqlens, first), c.shared_key_dim, c.rope_base)
            q = torch.cat([q[..., : c.key_dim], rotate(q[..., c.key_dim :], by[:, None])], -1)
            shared_key = rotate(shared_key, by)

        if isinstance(past, Window):
            o, largest = self._in_latent_space(q, torch.cat([latent, shared_key], -1), past), None
        else:
            kv = self.kv_b_proj(latent).view(-1, c.heads, c.key_dim + c.value_dim)
            k, v = kv.split_with_sizes([c.key_dim, c.value_dim], -1)
            k = torch.cat([k, shared_key[:, None].expand(-1, c.heads, -1)], -1)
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
        up = self.kv_b_proj.matrix().view(c.heads, -1, c.kv_rank)
        own = batched(q[..., : c.key_dim].transpose(0, 1), up[:, : c.key_dim]).transpose(0, 1)
        q = torch.cat([own, q[..., c.key_dim :]], -1)
        history = window.append(self, latents)
        o = latent_attention(q, history, c.kv_rank, window.cu_seqlens, window.starts, window.past)
        return batched(o.transpose(0, 1), up[:, c.key_dim :].mT).transpose(0, 1)
