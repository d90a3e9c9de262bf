"""KDA as dense products over tiles of 16 tokens, in PyTorch, for any device."""

import torch
from torch import Tensor

from k3.kernels.kda.reference import l2_normalize

TILE = 16
# With g ≥ −5 a tile's summed log-decay lies in (−80, 0). Centring that range keeps small gradients
# from underflowing; a constant, unlike a shift taken from the tile, keeps later tokens out of
# earlier outputs.
SHIFT = 40.0
# An unbounded gate below this has erased the state to fp32's precision already, and would only
# cost the running sum its digits.
FLOOR = -30.0


def tiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    start: Tensor | None = None,
    *,
    bounded: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and each sequence's last state, [sequences, heads, d_k, d_v]."""
    slots, longest_first, alive = _layout(cu_seqlens)
    slots = slots.to(q.device)

    def tiles(x: Tensor) -> Tensor:
        """[tokens, heads, d] -> [tiles, heads, TILE, d]; a padding token changes no state."""
        padded = x.new_zeros(sum(alive) * TILE, *x.shape[1:]).index_copy(0, slots, x)
        return torch.unflatten(padded, 0, (-1, TILE)).transpose(1, 2)

    with torch.autocast(q.device.type, enabled=False):
        q = tiles(l2_normalize(q.float()) * q.shape[-1] ** -0.5)
        k, v, beta = (
            tiles(x) for x in (l2_normalize(k.float()), v.float(), beta.float()[..., None])
        )
        c = tiles(g.float() if bounded else g.float().clamp(min=FLOOR)).cumsum(2)
        kk, qk = (_factored if bounded else _pairwise)(q, k, c)
        decay = c.exp()
        wu = torch.linalg.solve_triangular(
            (beta * kk).tril(-1),
            beta * torch.cat([k * decay, v], -1),
            upper=False,
            unitriangular=True,
        )
        w, u = wu.split([k.shape[-1], v.shape[-1]], -1)
        leaving = (k * (c[:, :, -1:] - c).exp()).mT
        terms = (w, u, q * decay, qk.tril(), leaving, decay[:, :, -1, :, None])

        shape = (len(longest_first), k.shape[1], k.shape[-1], v.shape[-1])
        state = v.new_zeros(shape) if start is None else start[longest_first]
        outputs, ends = [], []
        for w, u, reading, a, leaving, kept in zip(*(x.split(alive) for x in terms), strict=True):
            if len(w) < len(state):
                state, finished = state[: len(w)], state[len(w) :]
                ends.append(finished)
            written = u - w @ state
            outputs.append(reading @ state + a @ written)
            state = kept * state + leaving @ written
    o = torch.cat(outputs).transpose(1, 2).flatten(0, 1)[slots]
    return o, torch.cat([state, *reversed(ends)])[longest_first.argsort()]


def _layout(cu_seqlens: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Orders tiles so that every sequence's n-th tile is adjacent, the longest sequence's first.

    Returns each token's place, the sequences in that order, and how many have an n-th tile.
    """
    lengths = cu_seqlens.diff()
    longest_first = lengths.argsort(descending=True, stable=True)
    alive = (lengths > torch.arange(0, int(lengths.max()), TILE)[:, None]).sum(1)
    sequence = torch.repeat_interleave(lengths)
    position = torch.arange(len(sequence)) - cu_seqlens[sequence]
    tile = (alive.cumsum(0) - alive)[position // TILE] + longest_first.argsort()[sequence]
    return tile * TILE + position % TILE, longest_first, alive.tolist()


def _factored(q: Tensor, k: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """(K ⊙ Γ)(K / Γ)ᵀ and (Q ⊙ Γ)(K / Γ)ᵀ."""
    up, down = (c + SHIFT).exp(), (k * (-SHIFT - c).exp()).mT
    return (k * up) @ down, (q * up) @ down


def _pairwise(q: Tensor, k: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The same from each pair's own decay, which cannot overflow whatever the gate."""
    decayed = (c[..., :, None, :] - c[..., None, :, :]).clamp(max=0).exp() * k[..., None, :, :]
    return (decayed @ k[..., None]).squeeze(-1), (decayed @ q[..., None]).squeeze(-1)
