"""The recurrence, one token at a time."""

from itertools import pairwise

import torch
from torch import Tensor


def l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and each sequence's last state, [sequences, heads, d_k, d_v]."""
    q, k = l2_normalize(q) * q.shape[-1] ** -0.5, l2_normalize(k)
    outputs, ends = [], []
    for i, (first, last) in enumerate(pairwise(cu_seqlens.tolist())):
        state = q.new_zeros(*q.shape[1:], v.shape[-1]) if start is None else start[i]
        for t in range(first, last):
            state = state * g[t].exp()[..., None]
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[t]))
        ends.append(state)
    return torch.stack(outputs), torch.stack(ends)
