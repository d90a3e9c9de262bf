from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

QUERIES = 1024
"""Queries whose logits exist at once; longer sequences recompute theirs in the backward pass."""


def _fp32(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """In bf16, a logit near QK-clip's threshold would be off by as much as a quarter."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a.float(), b.float())


def _block(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries are the last tokens of the keys."""
    future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
    logits = _fp32("qhd,khd->qhk", q, k).masked_fill(future[:, None], -torch.inf)
    o = _fp32("qhk,khd->qhd", logits.softmax(-1), v)
    return o, logits.logsumexp(-1), logits.detach().amax((0, 2))


def attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    blocks = []
    lengths = cu_seqlens.diff().tolist()
    for queries, keys, values in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):
        if len(keys) <= QUERIES:
            blocks.append(_block(queries, keys, values))
            continue
        for first, last in pairwise([*range(0, len(keys), QUERIES), len(keys)]):
            part = (queries[first:last], keys[:last], values[:last])
            blocks.append(checkpoint(_block, *part, use_reentrant=False))
    o, lse, largest = zip(*blocks, strict=True)
    return torch.cat(o), torch.cat(lse), torch.stack(largest).amax(0)


def latent_attention(
    q: Tensor, latents: Tensor, rank: int, cu_seqlens: Tensor, rows: Tensor, past: Tensor
) -> Tensor:
    lengths = cu_seqlens.diff()
    padded = pad_sequence(list(q.split(lengths.tolist())), batch_first=True)
    keys = latents[rows, : int((past + lengths).max())]
    steps = torch.arange(padded.shape[1])
    future = torch.arange(keys.shape[1]) > (past[:, None] + steps)[..., None]
    logits = _fp32("bqhd,bkd->bqhk", padded, keys)
    weights = logits.masked_fill(future[:, :, None].to(q.device), -torch.inf).softmax(-1)
    o = _fp32("bqhk,bkd->bqhd", weights, keys[..., :rank])
    return o[steps < lengths[:, None]]
