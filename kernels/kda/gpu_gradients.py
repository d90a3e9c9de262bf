"""The gradients of q, k, the gate and β, one program for each tile and head."""

import triton
import triton.language as tl

from k3.kernels.kda.gpu_state import TILES, decayed, read_state, stepped_back, tile_rows
from k3.kernels.kda.gpu_tile import TILE, decays, gate_input, unit
from k3.kernels.launch import product, program, read, tile_span, write


@triton.jit
def _ununit(d: tl.tensor, direction: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scale * (d - direction * tl.sum(d * direction, 1, keep_dims=True))


@triton.jit
def gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, z: tl.tensor, beta: tl.tensor, log_rate: tl.tensor,
    bias: tl.tensor, reading: tl.tensor, probing: tl.tensor, leaving: tl.tensor, kept: tl.tensor,
    u: tl.tensor, states: tl.tensor, do: tl.tensor, dp: tl.tensor, dstates: tl.tensor,
    dq: tl.tensor, dk: tl.tensor, dz: tl.tensor, dbeta: tl.tensor, dlog_rate: tl.tensor,
    dbias: tl.tensor, cu_seqlens: tl.tensor, owners: tl.tensor, firsts: tl.tensor,
    first_chunks: tl.tensor,
    BOUND: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = reading.dtype.element_ty
    tile = program(0)
    sequence, begin, end, first = tile_span(tile, cu_seqlens, owners, firsts, TILE)
    before = (first - begin) // TILE % TILES
    after = tl.minimum(-before + (TILES - 1), (end - first - 1) // TILE)
    chunk = tl.load(first_chunks + sequence) + (first - begin) // TILE // TILES
    rows, inside = tile_rows(first, end, H)
    keys = tl.arange(0, KEY)

    dreading, probed = tl.zeros([TILE, KEY], tl.float32), tl.zeros([TILE, KEY], tl.float32)
    dleaving, dlast = tl.zeros([TILE, KEY], tl.float32), tl.zeros([KEY], tl.float32)
    dmixing, dlower = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    dstrength = tl.zeros([TILE], tl.float32)
    for first_column in range(0, DV, VALUE):
        columns = first_column + tl.arange(0, VALUE)
        # The state before this tile and the gradient of the one after it, from the chunk's ends.
        state = read_state(states, chunk, keys, columns, H, DK, DV)
        for step in range(before):
            other, whole = tile_rows(first + (-before + step) * TILE, end, H)
            state = decayed(state, kept, tile + step - before, keys, H, DK)
            left = tl.trans(read(leaving, other, whole, keys, DK))
            state += product(left, read(u, other, whole, columns, DV), dtype)
        dstate = read_state(dstates, chunk, keys, columns, H, DK, DV)
        for step in range(after):
            other, whole = tile_rows(first + (after - step) * TILE, end, H)
            dstate = stepped_back(
                decayed(dstate, kept, tile + after - step, keys, H, DK), reading, probing, beta,
                read(do, other, whole, columns, DV), read(dp, other, whole, columns, DV),
                other, whole, keys, DK,
            )[0]  # fmt: skip
        dout, d = read(do, rows, inside, columns, DV), read(dp, rows, inside, columns, DV)
        written = read(u, rows, inside, columns, DV)
        dreading += product(dout, tl.trans(state), dtype)
        probed += product(d, tl.trans(state), dtype)
        dleaving += product(written, tl.trans(dstate), dtype)
        dlast += tl.sum(state * dstate, 1)
        dmixing += product(dout, tl.trans(written), dtype)
        dlower -= product(d, tl.trans(written), dtype)
        dstrength += tl.sum(d.to(tl.float32) * read(v, rows, inside, columns, DV), 1)

    direction, q_scale = unit(read(q, rows, inside, keys, DK))
    key, k_scale = unit(read(k, rows, inside, keys, DK))
    query = direction * DK**-0.5
    level, rate = gate_input(read(z, rows, inside, keys, DK), log_rate, bias, keys, DK)
    opened = tl.sigmoid(rate * level)
    decay, up, down, out, last = decays(BOUND * opened, inside)
    strength = tl.load(beta + rows, inside, other=0.0).to(tl.float32)[:, None]

    # A's diagonal is q·k without any decay. Left in, it would cancel in the gate's gradient, and
    # drown what a strong decay leaves of the rest.
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    diagonal = tl.sum(tl.where(i == j, dmixing, 0.0), 1, keep_dims=True)
    dmixing, dlower = tl.where(i > j, dmixing, 0.0), tl.where(i > j, dlower, 0.0)
    dquery = product(dmixing, key * down, dtype) * up + dreading * decay
    as_reader = product(dlower, key * down, dtype) * up - probed * decay
    tl.store(dbeta + rows, dstrength + tl.sum(as_reader * key, 1), inside)
    as_reader *= strength
    as_writer = product(tl.trans(dmixing), query * up, dtype)
    as_writer = (as_writer + product(tl.trans(dlower * strength), key * up, dtype)) * down
    dleaving *= out

    # A token's decay acts on what it and later tokens read, and on what earlier ones leave.
    dg = tl.cumsum(query * dquery + key * (as_reader - as_writer), 0, reverse=True)
    dg += product(tl.where(i > j, 1.0, 0.0), key * dleaving, tl.float32) + (dlast * last)[None, :]
    dlevel = tl.where(inside[:, None], dg * BOUND * rate * opened * (1 - opened), 0.0)
    write(dz, rows, inside, keys, DK, dlevel)
    tl.store(dbias + (tile * H + program(1)) * DK + keys, tl.sum(dlevel, 0), keys < DK)
    tl.store(dlog_rate + tile * H + program(1), tl.sum(dlevel * level))
    dquery = (dquery + diagonal * key) * DK**-0.5
    write(dq, rows, inside, keys, DK, _ununit(dquery, direction, q_scale))
    dkey = as_reader + as_writer + dleaving + diagonal * query
    write(dk, rows, inside, keys, DK, _ununit(dkey, key, k_scale))
