"""QK-clip: shrinks the query and key weights of a head whose logits have grown too large."""

import torch
from torch import Tensor

from k3.model.mla import MLA


@torch.no_grad()
def qk_clip(mla: MLA, largest: Tensor, threshold: float) -> None:
    """largest: [heads]. Scales such a head's logits by `threshold / largest`."""
    c = mla.config
    factor = (threshold / largest.clamp(min=threshold))[:, None]
    own = factor.sqrt().expand(-1, c.key_dim)
    # The key that all heads share stays, so the query that meets it takes the whole factor.
    query = torch.cat([own, factor.expand(-1, c.shared_key_dim)], 1)
    key_and_value = torch.cat([own, own.new_ones(c.heads, c.value_dim)], 1)
    (mla.q_proj if c.q_rank is None else mla.q_b_proj).scale_rows(query.flatten())
    mla.kv_b_proj.scale_rows(key_and_value.flatten())
