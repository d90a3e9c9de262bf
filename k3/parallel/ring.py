"""Ring attention: at hop h a rank's first document meets its keys on the rank h places earlier."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from k3.kernels.attention import attention
from k3.model.mla import MLA
from k3.parallel.fragment import Cuts
from k3.parallel.mesh import Group
from k3.records.batch import offsets

Attended = tuple[Tensor, Tensor, Tensor]
"""The output, the logits' log-sum-exp, and each head's largest logit."""


class SplitMLA(MLA):
    group: Group

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Attended:
        if len(q) == cu_seqlens[-1]:
            return super().attend(q, k, v, cu_seqlens)
        cuts = Cuts(cu_seqlens, self.group)
        o, lse, largest = super().attend(q, k, v, cuts.cu_seqlens)
        if cuts.clean:
            return o, lse, largest
        first = int(cuts.cu_seqlens[1]) if cuts.earlier else 0
        last = len(k) - cuts.seen(self.group.rank, by=self.group.rank + 1)
        sent = torch.cat([k[last:], v[last:]], -1)
        far = _Earlier.apply(cuts, v.shape[-1], q[:first], sent)  # type: ignore[no-untyped-call]
        near, total, largest = _merge((o[:first], lse[:first], largest), far)
        return torch.cat([near, o[first:]]), torch.cat([total, lse[first:]]), largest


def _merge(a: Attended, b: Attended) -> Attended:
    lse = torch.logaddexp(a[1], b[1])
    o = a[0] * (a[1] - lse).exp()[..., None] + b[0] * (b[1] - lse).exp()[..., None]
    return o, lse, a[2].maximum(b[2])


def _against(q: Tensor, kv: Tensor, values: int) -> Attended:
    k, v = kv.split([kv.shape[-1] - values, values], -1)
    return attention(q, k, v, offsets([len(q)]), offsets([len(kv)]), causal=False)


class _Earlier(torch.autograd.Function):
    """No rank keeps another's keys: they come round again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, cuts: Cuts, values: int, q: Tensor, kv: Tensor) -> Attended:
        o = q.new_zeros(*q.shape[:2], values, dtype=torch.float32)
        nothing = o.new_full(q.shape[1:2], -torch.inf)
        result = (o, nothing.repeat(len(q), 1), nothing)
        for theirs in _hops(cuts, kv):
            if len(theirs):
                result = _merge(result, _against(q, theirs, values))
        ctx.cuts, ctx.values = cuts, values
        ctx.save_for_backward(q, kv, *result[:2])
        ctx.mark_non_differentiable(result[2])
        return result

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, o, lse = ctx.saved_tensors
        cuts, rank = ctx.cuts, ctx.cuts.group.rank
        dq, dkv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, kv))
        for hop, theirs in enumerate(_hops(ctx.cuts, kv), 1):
            dtheirs = theirs
            if len(theirs):
                with torch.enable_grad():
                    inputs = (q.detach().requires_grad_(), theirs.detach().requires_grad_())
                    part, part_lse, _ = _against(*inputs, ctx.values)
                weight = (part_lse - lse).exp()
                dpart = (weight[..., None] * do, weight * (dlse + (do * (part - o)).sum(-1)))
                dq_part, dtheirs = torch.autograd.grad((part, part_lse), inputs, dpart)
                dq += dq_part
            returned = kv.new_empty(cuts.seen(rank, by=rank + hop), *kv.shape[1:])
            for transfer in _shift(cuts.group, dtheirs.contiguous(), returned, -hop):
                transfer.wait()
            if len(returned):
                dkv += returned
        return None, None, dq, dkv


def _hops(cuts: Cuts, kv: Tensor) -> Iterator[Tensor]:
    """The keys and values of each hop, or none. The next hop's travel while these are used."""
    rank = cuts.group.rank

    def begin(hop: int) -> tuple[Tensor, Sequence[distributed.Work]]:
        theirs = kv.new_empty(cuts.seen(rank - hop, by=rank), *kv.shape[1:])
        return theirs, _shift(cuts.group, kv[: cuts.seen(rank, by=rank + hop)], theirs, hop)

    coming = begin(1)
    for hop in range(1, cuts.group.size):
        theirs, transfers = coming
        for transfer in transfers:
            transfer.wait()
        coming = begin(hop + 1)
        yield theirs


def _shift(group: Group, sent: Tensor, received: Tensor, hop: int) -> Sequence[distributed.Work]:
    transfers = [
        distributed.P2POp(operation, tensor, group.members[group.rank + step], group.handle)
        for operation, tensor, step in (
            (distributed.isend, sent, hop),
            (distributed.irecv, received, -hop),
        )
        if len(tensor)
    ]
    return distributed.batch_isend_irecv(transfers) if transfers else []
