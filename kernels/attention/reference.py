import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

QUERIES = 1024
"""Queries whose logits exist at once; longer sequences recompute theirs in the backward pass."""


def _fp32(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """In bf16, a logit near QK-clip's threshold would be off by as much as a quarter."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a.float(), b.float())


def _block(q: Tensor, k: Tensor, v: Tensor, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """Query `i` sees the keys before `reach + i`."""
    logits = _fp32("qhd,khd->qhk", q, k)
    hidden = torch.ones_like(logits[:, 0], dtype=torch.bool).triu(reach)[:, None]
    blind = hidden.all(-1)
    # A query without keys would give NaN, and pass it to every gradient.
    safe = logits.masked_fill(hidden & ~blind[..., None], -torch.inf)
    o = _fp32("qhk,khd->qhd", safe.softmax(-1), v).masked_fill(blind[..., None], 0)
    tops = F.pad(
        logits.detach().masked_fill(hidden, -torch.inf), (0, 1, 0, 0, 0, 1), value=-torch.inf
    )
    return o, safe.logsumexp(-1).masked_fill(blind, -torch.inf), tops.amax((0, 2))


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_keys: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = []
    own, seen = cu_seqlens.diff().tolist(), cu_keys.diff().tolist()
    for queries, keys, values in zip(q.split(own), k.split(seen), v.split(seen), strict=True):
        reach = len(keys) - len(queries) + 1 if causal else len(keys)
        if len(queries) <= QUERIES:
            blocks.append(_block(queries, keys, values, reach))
            continue
        for first in range(0, len(queries), QUERIES):
            last = max(0, reach + first + QUERIES)
            part = (queries[first : first + QUERIES], keys[:last], values[:last], reach + first)
            blocks.append(checkpoint(_block, *part, use_reentrant=False))
    o, lse, largest = zip(*blocks, strict=True)
    return torch.cat(o), torch.cat(lse), torch.stack(largest).amax(0)


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, starts: Tensor, past: Tensor
) -> Tensor:
    lengths = cu_seqlens.diff()
    padded = pad_sequence(list(q.split(lengths.tolist())), batch_first=True)
    places = torch.arange(int((past + lengths).max())).minimum((past + lengths - 1)[:, None])
    keys = latents[starts[:, None] + places]
    steps = torch.arange(padded.shape[1])
    future = torch.arange(keys.shape[1]) > (past[:, None] + steps)[..., None]
    logits = _fp32("bqhd,bkd->bqhk", padded, keys)
    weights = logits.masked_fill(future[:, :, None].to(q.device), -torch.inf).softmax(-1)
    o = _fp32("bqhk,bkd->bqhd", weights, keys[..., :rank])
    return o[steps < lengths[:, None]]
