from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Visible:
    """Token `t` sees the slots `table[sequences[t], firsts[t]:ends[t]]`. All are CPU int64."""

    table: Tensor
    sequences: Tensor
    """Rising, so that a sequence's tokens lie together."""
    firsts: Tensor
    ends: Tensor
    device: torch.device

    @cached_property
    def rectangles(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Sequences with equally many tokens: [B, T] tokens, [B, S] slots and a [B, T, S] mask."""
        counts, found = self.sequences.bincount(), []
        for count in counts.unique().tolist():
            members = (counts == count).nonzero()
            tokens = (counts.cumsum(0) - counts)[members] + torch.arange(count)
            firsts, ends = self.firsts[tokens], self.ends[tokens]
            places = firsts[:, :1] + torch.arange(int((ends[:, -1] - firsts[:, 0]).max()))
            # Padding repeats a slot that was written, since another may hold a NaN.
            slots = self.table[members, places.minimum(ends[:, -1:] - 1)]
            places, firsts, ends = (x.to(self.device) for x in (places, firsts, ends))
            mask = (firsts[..., None] <= places[:, None]) & (places[:, None] < ends[..., None])
            found.append((tokens.to(self.device), slots.to(self.device), mask))
        return found


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    o, kv_heads = values.new_empty(*q.shape[:2], values.shape[2]), keys.shape[1]
    group = q.shape[1] // kv_heads
    for tokens, slots, mask in visible.rectangles:
        # The heads that share a key are more queries of it, so no key is repeated.
        queries = q[tokens].unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
        k, v = keys[slots].transpose(1, 2), values[slots].transpose(1, 2)
        seen = mask.repeat_interleave(group, 1)[:, None]
        if softcap is None and sinks is None:
            out = F.scaled_dot_product_attention(queries.to(k.dtype), k, v, seen, scale=scale)
        else:
            logits = (queries.to(k.dtype) @ k.mT).float() * scale
            if softcap is not None:
                logits = softcap * (logits / softcap).tanh()
            logits = logits.masked_fill(~seen, -torch.inf)
            total = logits.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(kv_heads, group, 1).repeat(1, mask.shape[1], 1))
            out = (logits - total).exp().to(v.dtype) @ v
        o[tokens] = out.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3).to(o.dtype)
    return o
