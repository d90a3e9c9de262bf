"""Grouped-query attention over a paged KV cache, for inference."""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.native import call, dense
from k3.kernels.paged_attention import reference
from k3.kernels.paged_attention.reference import Visible

__all__ = ["Visible", "paged_attention"]


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q: [tokens, heads, d_k], keys: [slots, kv_heads, d_k], values: [slots, kv_heads, d_v].

    Returns [tokens, heads, d_v]. `sinks`: [heads] are logits that take weight and give no value.
    """
    if not use_native(q):
        return reference.paged_attention(q, keys, values, visible, scale, softcap, sinks)
    q, table = dense(q), visible.table
    o = q.new_empty(*q.shape[:2], values.shape[2])
    sizes = (*q.shape, *values.shape[1:], table.shape[1])
    places = (table, visible.sequences, visible.firsts, visible.ends)
    inputs = (q, dense(keys), dense(values), None if sinks is None else dense(sinks))
    call("paged_attention", *sizes, scale, softcap or 0.0, *places, *inputs, o)
    return o
