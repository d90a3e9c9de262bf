"""The attention that k3 registers with `transformers`, for packed batches and KV caches.

A model builds its masks once for a pass and hands each layer its own. While `attending` is in
force, a mask is not a tensor but the model's rule for it, with the function that does the work.
So the function also reaches a layer that is recomputed in the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from k3.kernels.attention import attention
from k3.model.prefixes import SharedPrefixes

IMPLEMENTATION = "k3"

Visible = Callable[[Tensor, Tensor], Tensor]
"""Whether queries see keys, from their positions in a sequence. The two broadcast."""


@dataclass(frozen=True)
class AttentionCall:
    """One layer's. q: [tokens, heads, d_k], k: [tokens, kv_heads, d_k], v likewise."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    softcap: float | None
    sinks: Tensor | None
    """[heads]: a logit that takes its part of the softmax and has no value."""
    window: int | None
    """In a sequence no longer than this, a query sees all keys up to its own."""
    visible: Visible


Attend = Callable[[AttentionCall], Tensor]
"""Returns [tokens, heads, d_v]."""

_attend: ContextVar[Attend | None] = ContextVar("attend", default=None)


@contextmanager
def attending(attend: Attend | None) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


@dataclass(frozen=True)
class PackedAttention:
    """Sequences end to end in one row. With shared prefixes the row has the owned positions."""

    cu_seqlens: Tensor
    shared: SharedPrefixes | None

    def __call__(self, call: AttentionCall) -> Tensor:
        q, k, v, cu_queries = call.q, call.k, call.v, self.cu_seqlens
        if self.shared:
            k, v, cu_queries = self.shared.expand(k), self.shared.expand(v), self.shared.cu_owned
        lengths = self.cu_seqlens.diff().tolist()
        if call.softcap or (call.window and max(lengths) > call.window):
            parts = (q.split(cu_queries.diff().tolist()), k.split(lengths), v.split(lengths))
            return torch.cat([_one_sequence(call, *part) for part in zip(*parts, strict=True)])
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        o, lse, _ = attention(q * call.scale, k, v, cu_queries, self.cu_seqlens)
        return o if call.sinks is None else o * (lse - call.sinks).sigmoid()[..., None]


def _one_sequence(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    places = torch.arange(len(k), device=k.device)
    mask = call.visible(places[len(k) - len(q) :, None], places)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return masked(call, q, k, v, mask)[0].transpose(0, 1)


def masked(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q, k, v: [batch, heads, time, d]; mask: true where a query sees a key. -> as q."""
    if not call.softcap and call.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = (q @ k.mT).float() * call.scale
    if call.softcap:
        logits = call.softcap * (logits / call.softcap).tanh()
    if mask is not None:
        logits = logits.masked_fill(~mask, torch.finfo(logits.dtype).min)
    weights = logits.softmax(-1)
    if call.sinks is not None:
        weights = weights * (logits.logsumexp(-1) - call.sinks[:, None]).sigmoid()[..., None]
    return weights.to(v.dtype) @ v


@dataclass(frozen=True)
class _Rule:
    attend: Attend
    window: int | None
    visible: Visible


def _mask(*, mask_function: Callable[..., Tensor], **options: Any) -> Any:
    if (attend := _attend.get()) is None:
        options["allow_is_causal_skip"] = False
        return sdpa_mask(mask_function=mask_function, **options)

    def visible(queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(())
        return mask_function(first, first, queries, keys)

    return _Rule(attend, options.get("local_size"), visible)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [batch, heads, time, d] -> [batch, time, heads, d_v]."""
    rule = attention_mask if isinstance(attention_mask, _Rule) else None
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    limits = (rule.window, rule.visible) if rule else (None, torch.ge)
    call = AttentionCall(module, q, k, v, scale, softcap, s_aux, *limits)
    if rule:
        return rule.attend(call).to(query.dtype).contiguous()[None], None
    return masked(call, query, key, value, attention_mask).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
