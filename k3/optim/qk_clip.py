"""QK-clip: shrinks the query and key weights of a head whose logits have grown too large."""

import torch
from torch import Tensor

from k3.model.mla import MLA


@torch.no_grad()
def qk_clip(mla: MLA, largest: Tensor, threshold: float) -> None:
    """largest: [heads]. Scales such a head's logits by `threshold / largest`."""
    c = mla.config
    factor = (threshold / largest.clamp(min=threshold))[:, None, None]
    query = (mla.q_proj if c.q_rank is None else mla.q_b_proj).weight.unflatten(0, (c.heads, -1))
    key = mla.kv_b_proj.weight.unflatten(0, (c.heads, -1))
    query[:, : c.key_dim] *= factor.sqrt()
    key[:, : c.key_dim] *= factor.sqrt()
    # The key that all heads share stays, so the query that meets it takes the whole factor.
    query[:, c.key_dim :] *= factor
