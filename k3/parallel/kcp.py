"""KDA context parallelism: a fragment acts on the state as S ← M S + S̃."""

import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.kda import kda_with_state
from k3.model.cache import Window
from k3.model.kda import KDA
from k3.parallel.collectives import stack
from k3.parallel.fragment import Cuts
from k3.parallel.mesh import Group
from k3.records.batch import offsets


class SplitKDA(KDA):
    group: Group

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
