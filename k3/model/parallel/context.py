"""Context parallelism: KDA's state across fragments, and ring attention."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from k3.chat.images import MERGE
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.kernels.attention import attention
from k3.kernels.kda import kda_with_state
from k3.model.attention import KDA, MLA
from k3.model.basic import take_parts
from k3.model.cache import Window
from k3.model.parallel.mesh import RankGroup, stack
from k3.records.batch import Batch, Images, offsets

# A batch that is cut along its tokens, into one fragment for each rank.


class Cuts:
    """Where a batch is cut, and which documents that cuts. Every rank can tell from the offsets."""

    def __init__(self, cu_seqlens: Tensor, group: RankGroup) -> None:
        self.group, starts = group, cu_seqlens.tolist()
        self.bounds: list[int] = [starts[-1] * r // group.size for r in range(group.size + 1)]
        self.origins: list[int] = [starts[bisect_right(starts, b) - 1] for b in self.bounds]
        """Where the document starts that each rank's first token is in."""
        first, last = self.bounds[group.rank : group.rank + 2]
        self.own = slice(first, last)
        self.cu_seqlens = cu_seqlens.clamp(first, last).unique_consecutive() - first
        """Of the pieces of documents on this rank."""

    def seen(self, rank: int, by: int) -> int:
        """How many of one rank's last tokens are in the document that a later rank starts in."""
        if not 0 <= rank < by < self.group.size:
            return 0
        return max(0, self.bounds[rank + 1] - max(self.bounds[rank], self.origins[by]))

    @property
    def earlier(self) -> range:
        """The ranks that hold the beginning of this rank's first document."""
        rank = self.group.rank
        return range(bisect_right(self.bounds, self.origins[rank]) - 1, rank)

    @property
    def clean(self) -> bool:
        """No document is cut."""
        return self.origins == self.bounds


@dataclass(frozen=True)
class Fragment(Batch):
    """`cu_seqlens` is still that of the whole batch."""

    group: RankGroup = RankGroup()  # noqa: RUF009

    def whole(self, values: Tensor) -> Tensor:
        sizes = [last - first for first, last in pairwise(Cuts(self.cu_seqlens, self.group).bounds)]
        padded = torch.cat([values, values.new_zeros(max(sizes) - len(values), *values.shape[1:])])
        every = zip(stack(self.group, padded), sizes, strict=True)
        return torch.cat([rows[:size] for rows, size in every])

    @property
    def sequences(self) -> Tensor:
        return super().sequences[Cuts(self.cu_seqlens, self.group).own]

    def ahead(self, values: Tensor, steps: int) -> Tensor:
        return super().ahead(self.whole(values), steps)[Cuts(self.cu_seqlens, self.group).own]


def fragment(batch: Batch, group: RankGroup, config: ModelConfig) -> Fragment:
    """For a batch with at least a token for each rank."""
    own = Cuts(batch.cu_seqlens, group).own
    values: dict[str, Any] = {f.name: getattr(batch, f.name) for f in fields(batch)}
    values |= {name: value[own] for name, value in values.items() if isinstance(value, Tensor)}
    values["cu_seqlens"] = batch.cu_seqlens
    if batch.images and config.vision:
        values["images"] = _images_in(batch.images, batch.tokens == config.placeholder, own)
    return Fragment(**values, group=group)


def _images_in(images: Images, placeholders: Tensor, own: slice) -> Images | None:
    """Those with a token in the fragment. An image that is cut is encoded on both sides."""
    grids = np.array(images.grid_thws)
    patches = np.cumsum([0, *grids.prod(1)]).tolist()
    tokens = np.cumsum([0, *grids[:, 1:].prod(1) // MERGE**2]).tolist()
    if tokens[-1] != (places := int(placeholders.sum())):
        raise UserError(
            f"the images make {tokens[-1]} tokens, and the input has {places} placeholders"
        )
    start, stop = (int(placeholders[:end].sum()) for end in (own.start, own.stop))
    if start == stop:
        return None
    first, last = bisect_right(tokens, start) - 1, bisect_right(tokens, stop - 1)
    return Images(
        images.pixel_values[patches[first] : patches[last]],
        images.grid_thws[first:last],
        kept=(start - tokens[first], stop - tokens[first]),
    )


# KDA context parallelism: a fragment acts on the state as S ← M S + S̃.


class SplitKDA(KDA):
    def __init__(self, whole: KDA, group: RankGroup) -> None:
        super().__init__(0, whole.config, whole.o_norm.eps)
        take_parts(self, whole)
        self.group = group

    def recur(
        self, inputs: tuple[Tensor, ...], cu_seqlens: Tensor, window: Window | None
    ) -> Tensor:
        *projected, z, beta = inputs
        if window or len(z) == cu_seqlens[-1]:
            return super().recur(inputs, cu_seqlens, window)
        cuts = Cuts(cu_seqlens, self.group)
        if cuts.clean:
            return super().recur(inputs, cuts.cu_seqlens, None)
        q, k, v = (x.view(z.shape) for x in self._convolve(projected, cuts))
        effects = stack(self.group, self._effect(q, k, v, z, beta, cuts), k, v, z, beta)

        # The document begins on the first of these ranks, where the state before it is zero.
        own = effects[cuts.earlier.start : cuts.earlier.stop]
        added, carried = own.chunk(2, -1)
        state = added[:1].sum(0)
        with torch.autocast(z.device.type, enabled=False):
            for later, m in zip(added[1:], carried[1:], strict=True):
                state = m @ state + later
        start = torch.cat([state[None], state.new_zeros(len(cuts.cu_seqlens) - 2, *state.shape)])
        return kda_with_state(q, k, v, z, beta, self.gate, cuts.cu_seqlens, start)[0]

    def _effect(
        self, q: Tensor, k: Tensor, v: Tensor, z: Tensor, beta: Tensor, cuts: Cuts
    ) -> Tensor:
        """[heads, d, 2 d]: S̃ beside M, of the piece that goes on in the next rank."""
        rank, (_, heads, size) = self.group.rank, z.shape
        length = cuts.seen(rank, by=rank + 1)
        if not length:
            return z.new_zeros(heads, size, 2 * size, dtype=torch.float32)
        q, k, v, z, beta = (x[-length:] for x in (q, k, v, z, beta))
        if not cuts.seen(rank - 1, by=rank + 1):
            _, end = kda_with_state(q, k, v, z, beta, self.gate, offsets([length]))
            return F.pad(end[0], (0, size))
        # Columns that start as the identity, and to which no value is written, end as M.
        start = F.pad(torch.eye(size, device=z.device), (size, 0)).repeat(1, heads, 1, 1)
        wide = F.pad(v, (0, size))
        return kda_with_state(q, k, wide, z, beta, self.gate, offsets([length]), start)[1][0]

    def _convolve(self, projected: list[Tensor], cuts: Cuts) -> list[Tensor]:
        """The window before a fragment may lie on several ranks, if theirs are very short."""
        reach, rank = self.config.conv_size - 1, self.group.rank
        tail = torch.stack([x[max(0, len(x) - reach) :] for x in projected])
        tails = stack(self.group, F.pad(tail, (0, 0, reach - tail.shape[1], 0)))
        pieces = [tails[r, :, reach - min(reach, cuts.seen(r, by=rank)) :] for r in cuts.earlier]
        before = torch.cat([tails[rank, :, :0], *pieces[-reach:]], 1)
        extra = before.shape[1]
        cu_seqlens = F.pad(cuts.cu_seqlens[1:] + extra, (1, 0))
        convolutions = (self.q_conv1d, self.k_conv1d, self.v_conv1d)
        return [
            convolution(torch.cat([window, x]), cu_seqlens, None)[extra:]
            for convolution, window, x in zip(convolutions, before, projected, strict=True)
        ]


# Ring attention: at hop h a rank's first document meets its keys on the rank h places earlier.

Attended = tuple[Tensor, Tensor, Tensor]
"""The output, the logits' log-sum-exp, and each head's largest logit."""


class SplitMLA(MLA):
    def __init__(self, whole: MLA, group: RankGroup) -> None:
        super().__init__(0, whole.config)
        take_parts(self, whole)
        self.group = group

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Attended:
        if len(q) == cu_seqlens[-1]:
            return super().attend(q, k, v, cu_seqlens)
        cuts = Cuts(cu_seqlens, self.group)
        if cuts.clean:
            return super().attend(q, k, v, cuts.cu_seqlens)
        ring, last = _Ring(cuts), len(k) - cuts.seen(self.group.rank, by=self.group.rank + 1)
        sent = _Open.apply(ring, torch.cat([k[last:], v[last:]], -1))  # type: ignore[no-untyped-call]
        o, lse, largest = super().attend(q, k, v, cuts.cu_seqlens)
        first = int(cuts.cu_seqlens[1]) if cuts.earlier else 0
        far = _Earlier.apply(ring, v.shape[-1], q[:first], sent)  # type: ignore[no-untyped-call]
        near, total, largest = _merge((o[:first], lse[:first], largest), far)
        return torch.cat([near, o[first:]]), torch.cat([total, lse[first:]]), largest


def _merge(a: Attended, b: Attended) -> Attended:
    lse = torch.logaddexp(a[1], b[1])
    o = a[0] * (a[1] - lse).exp()[..., None] + b[0] * (b[1] - lse).exp()[..., None]
    return o, lse, a[2].maximum(b[2])


def _against(q: Tensor, kv: Tensor, values: int) -> Attended:
    k, v = kv.split([kv.shape[-1] - values, values], -1)
    return attention(q, k, v, offsets([len(q)]), offsets([len(kv)]), causal=False)


class _Ring:
    """One transfer at a time in each direction: keys go on, and their gradients back."""

    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self._travelling: dict[bool, tuple[Tensor, list[distributed.Work]]] = {}

    def begin(self, sent: Tensor, hop: int) -> None:
        group = self.cuts.group
        ends = sorted((group.rank, group.rank - hop))
        received = sent.new_empty(self.cuts.seen(*ends), *sent.shape[1:])
        transfers = [
            distributed.P2POp(operation, tensor, group.members[group.rank + step], group.handle)
            for operation, tensor, step in (
                (distributed.isend, sent.contiguous(), hop),
                (distributed.irecv, received, -hop),
            )
            if len(tensor)
        ]
        works = distributed.batch_isend_irecv(transfers) if transfers else []
        self._travelling[hop < 0] = received, works

    def end(self, *, back: bool = False) -> Tensor:
        received, works = self._travelling.pop(back)
        for work in works:
            work.wait()
        return received

    def add_returned(self, dkv: Tensor) -> Tensor:
        return dkv + returned if len(returned := self.end(back=True)) else dkv

    def hops(self, kv: Tensor, theirs: Tensor) -> Iterator[Tensor]:
        """The keys and values of each hop, or none. The next hop's travel while these are used."""
        rank = self.cuts.group.rank
        for hop in range(2, self.cuts.group.size + 1):
            self.begin(kv[: self.cuts.seen(rank, by=rank + hop)], hop)
            yield theirs
            theirs = self.end()


class _Open(torch.autograd.Function):
    """Puts the first keys, and the last gradients, behind the rank's attention to its own."""

    @staticmethod
    def forward(ctx: Any, ring: _Ring, kv: Tensor) -> Tensor:
        ctx.ring = ring
        ring.begin(kv, 1)
        return kv

    @staticmethod
    def backward(ctx: Any, dkv: Tensor) -> tuple[None, Tensor]:
        return None, ctx.ring.add_returned(dkv)


class _Earlier(torch.autograd.Function):
    """A rank keeps its neighbour's keys. The others' come round again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, ring: _Ring, values: int, q: Tensor, kv: Tensor) -> Attended:
        o = q.new_zeros(*q.shape[:2], values, dtype=torch.float32)
        nothing = o.new_full(q.shape[1:2], -torch.inf)
        result, neighbour = (o, nothing.repeat(len(q), 1), nothing), ring.end()
        for theirs in ring.hops(kv, neighbour):
            if len(theirs):
                result = _merge(result, _against(q, theirs, values))
        ctx.ring, ctx.values = ring, values
        ctx.save_for_backward(q, kv, neighbour, *result[:2])
        ctx.mark_non_differentiable(result[2])
        return result

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, neighbour, o, lse = ctx.saved_tensors
        dq, dkv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, kv))
        for hop, theirs in enumerate(ctx.ring.hops(kv, neighbour), 1):
            dtheirs = theirs
            if len(theirs):
                with torch.enable_grad():
                    inputs = (q.detach().requires_grad_(), theirs.detach().requires_grad_())
                    part, part_lse, _ = _against(*inputs, ctx.values)
                weight = (part_lse - lse).exp()
                dpart = (weight[..., None] * do, weight * (dlse + (do * (part - o)).sum(-1)))
                dq_part, dtheirs = torch.autograd.grad((part, part_lse), inputs, dpart)
                dq += dq_part
            if ctx.needs_input_grad[3]:
                dkv = ctx.ring.add_returned(dkv) if hop > 1 else dkv
                ctx.ring.begin(dtheirs, -hop)
        return None, None, dq, dkv
