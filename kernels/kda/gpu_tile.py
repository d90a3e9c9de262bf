"""What one tile of 16 tokens computes by itself, in Triton; tiled.py has the same in PyTorch."""

import triton
import triton.language as tl

from k3.kernels.kda.tiled import SHIFT as _SHIFT
from k3.kernels.kda.tiled import TILE as _TILE
from k3.kernels.launch import product, program, read, tile_span, write

TILE, SHIFT = tl.constexpr(_TILE), tl.constexpr(_SHIFT)


@triton.jit
def unit(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its rows at length 1, and the factor that did it."""
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)
    return x * scale, scale


@triton.jit
def gate_input(
    z: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, columns: tl.tensor, DK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """z + bias, and exp(A), for the program's head."""
    own = tl.load(bias + program(1) * DK + columns, columns < DK, other=0.0)
    return z.to(tl.float32) + own, tl.exp(tl.load(log_rate + program(1)).to(tl.float32))


@triton.jit
def decays(g: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """Γ, Γ and 1/Γ with the shift, Γ_last / Γ, and Γ_last. A padding token does not decay."""
    g = tl.where(inside[:, None], g, 0.0)
    c, last = tl.cumsum(g, 0), tl.sum(g, 0)
    return tl.exp(c), tl.exp(c + SHIFT), tl.exp(-c - SHIFT), tl.exp(last[None, :] - c), tl.exp(last)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """(I + L)⁻¹, joining diagonal blocks in pairs. The series in powers of L would take as many
    products, and lose three digits when a key repeats."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, lower, 0.0)
    for level in tl.static_range(1, 4):
        between = tl.where((i >> level) ^ (j >> level) == 1, lower, 0.0)
        inverse -= product(product(inverse, between, tl.float32), inverse, tl.float32)
    return inverse


@triton.jit
def prepare(
    q: tl.tensor, k: tl.tensor, z: tl.tensor, beta: tl.tensor, log_rate: tl.tensor, bias: tl.tensor,
    reading: tl.tensor, probing: tl.tensor, leaving: tl.tensor, kept: tl.tensor,
    inverse: tl.tensor, mixing: tl.tensor,
    cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    BOUND: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, KEY: tl.constexpr,
) -> None:  # fmt: skip
    """Q ⊙ Γ, K ⊙ Γ, K ⊙ Γ_last / Γ, Γ_last, (I + L)⁻¹ and A: all that needs no state."""
    _, _, end, first = tile_span(program(0), cu_seqlens, owners, firsts, TILE)
    places, columns = tl.arange(0, TILE), tl.arange(0, KEY)
    rows, inside = (first + places) * H + program(1), first + places < end
    query = unit(read(q, rows, inside, columns, DK))[0] * DK**-0.5
    key = unit(read(k, rows, inside, columns, DK))[0]
    level, rate = gate_input(read(z, rows, inside, columns, DK), log_rate, bias, columns, DK)
    decay, up, down, out, last = decays(BOUND * tl.sigmoid(rate * level), inside)
    write(reading, rows, inside, columns, DK, query * decay)
    write(probing, rows, inside, columns, DK, key * decay)
    write(leaving, rows, inside, columns, DK, key * out)
    tl.store(kept + (program(0) * H + program(1)) * DK + columns, last, columns < DK)

    dtype: tl.constexpr = reading.dtype.element_ty
    earlier = tl.trans(key * down)
    strength = tl.load(beta + rows, inside, other=0.0).to(tl.float32)[:, None]
    i, j = places[:, None], places[None, :]
    lower = tl.where(i > j, strength * product(key * up, earlier, dtype), 0.0)
    write(inverse, rows, inside, places, TILE, _inverse(lower))
    write(
        mixing,
        rows,
        inside,
        places,
        TILE,
        tl.where(i >= j, product(query * up, earlier, dtype), 0.0),
    )
