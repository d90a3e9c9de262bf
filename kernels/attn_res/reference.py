from collections.abc import Sequence

import torch
from torch import Tensor


def attn_res(sources: Sequence[Tensor], w: Tensor, eps: float) -> Tensor:
    stack = torch.stack([source.float() for source in sources])
    scores = (stack * w).sum(-1) * torch.rsqrt(stack.square().mean(-1) + eps)
    return (scores.softmax(0)[..., None] * stack).sum(0)
