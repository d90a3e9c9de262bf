"""The two sweeps along a sequence, each program with some columns of one head's state.

With P = β (V − (K ⊙ Γ) S), a tile writes U = (I + L)⁻¹ P. Only one state in CHUNK tokens is stored.
"""

import triton
import triton.language as tl

from k3.kernels.kda.gpu_tile import TILE
from k3.kernels.launch import product, program, read, write

TILES = tl.constexpr(4)
CHUNK = tl.constexpr(TILES.value * TILE.value)


@triton.jit
def read_state(
    states: tl.tensor, index: tl.tensor, keys: tl.tensor, columns: tl.tensor,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The program's head of states[index], or zeros."""
    if states is None:
        return tl.zeros([keys.shape[0], columns.shape[0]], tl.float32)
    else:
        rows = (index * H + program(1)) * DK + keys
        return read(states, rows, keys < DK, columns, DV).to(tl.float32)


@triton.jit
def write_state(
    states: tl.tensor, index: tl.tensor, keys: tl.tensor, columns: tl.tensor,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, state: tl.tensor,
) -> None:  # fmt: skip
    if states is not None:
        write(states, (index * H + program(1)) * DK + keys, keys < DK, columns, DV, state)


@triton.jit
def tile_rows(first: tl.tensor, end: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tokens = first + tl.arange(0, TILE)
    return tokens * H + program(1), tokens < end


@triton.jit
def decayed(
    state: tl.tensor,
    kept: tl.tensor,
    tile: tl.tensor,
    keys: tl.tensor,
    H: tl.constexpr,
    DK: tl.constexpr,
) -> tl.tensor:
    return (
        state * tl.load(kept + (tile * H + program(1)) * DK + keys, keys < DK, other=0.0)[:, None]
    )


@triton.jit
def stepped_back(
    dstate: tl.tensor, reading: tl.tensor, probing: tl.tensor, beta: tl.tensor,
    dout: tl.tensor, dp: tl.tensor, rows: tl.tensor, inside: tl.tensor, keys: tl.tensor,
    DK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds what a tile's two readings of the state bring to its gradient. Also returns dV."""
    dtype: tl.constexpr = reading.dtype.element_ty
    dvalue = dp * tl.load(beta + rows, inside, other=0.0).to(tl.float32)[:, None]
    dstate += product(tl.trans(read(reading, rows, inside, keys, DK)), dout, dtype)
    return dstate - product(tl.trans(read(probing, rows, inside, keys, DK)), dvalue, dtype), dvalue


@triton.jit
def sweep(
    reading: tl.tensor, probing: tl.tensor, leaving: tl.tensor, kept: tl.tensor,
    inverse: tl.tensor, mixing: tl.tensor, v: tl.tensor, beta: tl.tensor, start: tl.tensor,
    o: tl.tensor, final: tl.tensor, u: tl.tensor, states: tl.tensor,
    cu_seqlens: tl.tensor, first_tiles: tl.tensor, first_chunks: tl.tensor,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes O and the final state; or, for the backward pass, U and each chunk's first state."""
    dtype: tl.constexpr = reading.dtype.element_ty
    sequence = program(0)
    begin, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    first_tile, first_chunk = tl.load(first_tiles + sequence), tl.load(first_chunks + sequence)
    keys, places = tl.arange(0, KEY), tl.arange(0, TILE)
    columns = program(2) * VALUE + tl.arange(0, VALUE)
    state = read_state(start, sequence, keys, columns, H, DK, DV)
    for tile in range(tl.cdiv(end - begin, TILE)):
        if tile % TILES.value == 0:
            write_state(states, first_chunk + tile // TILES.value, keys, columns, H, DK, DV, state)
        rows, inside = tile_rows(begin + tile * TILE.value, end, H)
        predicted = product(read(probing, rows, inside, keys, DK), state, dtype)
        strength = tl.load(beta + rows, inside, other=0.0).to(tl.float32)[:, None]
        p = strength * (read(v, rows, inside, columns, DV) - predicted)
        written = product(read(inverse, rows, inside, places, TILE), p, dtype)
        if o is None:
            write(u, rows, inside, columns, DV, written)
        else:
            out = product(read(reading, rows, inside, keys, DK), state, dtype)
            out += product(read(mixing, rows, inside, places, TILE), written, dtype)
            write(o, rows, inside, columns, DV, out)
        state = decayed(state, kept, first_tile + tile, keys, H, DK)
        state += product(tl.trans(read(leaving, rows, inside, keys, DK)), written, dtype)
    write_state(final, sequence, keys, columns, H, DK, DV, state)


@triton.jit
def sweep_back(
    reading: tl.tensor, probing: tl.tensor, leaving: tl.tensor, kept: tl.tensor,
    inverse: tl.tensor, mixing: tl.tensor, beta: tl.tensor, do: tl.tensor, dfinal: tl.tensor,
    dp: tl.tensor, dv: tl.tensor, dstates: tl.tensor, dstart: tl.tensor,
    cu_seqlens: tl.tensor, first_tiles: tl.tensor, first_chunks: tl.tensor,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of P, of V, of each chunk's last state and of the start."""
    dtype: tl.constexpr = reading.dtype.element_ty
    sequence = program(0)
    begin, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    first_tile, first_chunk = tl.load(first_tiles + sequence), tl.load(first_chunks + sequence)
    keys, places = tl.arange(0, KEY), tl.arange(0, TILE)
    columns = program(2) * VALUE + tl.arange(0, VALUE)
    dstate, count = (
        read_state(dfinal, sequence, keys, columns, H, DK, DV),
        tl.cdiv(end - begin, TILE),
    )
    for done in range(count):
        tile = count - 1 - done
        if (tile % TILES.value == TILES.value - 1) or done == 0:
            write_state(
                dstates, first_chunk + tile // TILES.value, keys, columns, H, DK, DV, dstate
            )
        rows, inside = tile_rows(begin + tile * TILE.value, end, H)
        dout = read(do, rows, inside, columns, DV)
        dwritten = product(tl.trans(read(mixing, rows, inside, places, TILE)), dout, dtype)
        dwritten += product(read(leaving, rows, inside, keys, DK), dstate, dtype)
        d = product(tl.trans(read(inverse, rows, inside, places, TILE)), dwritten, dtype)
        dstate = decayed(dstate, kept, first_tile + tile, keys, H, DK)
        dstate, dvalue = stepped_back(
            dstate, reading, probing, beta, dout, d, rows, inside, keys, DK
        )
        write(dp, rows, inside, columns, DV, d)
        write(dv, rows, inside, columns, DV, dvalue)
    write_state(dstart, sequence, keys, columns, H, DK, DV, dstate)
