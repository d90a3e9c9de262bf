"""The recurrence itself, on a cached state, for the few tokens of a decoding step.

A draft's tokens are read with `Carry.update` off, and the accepted ones again with it on. Since
nothing is divided by a decay, any gate is safe here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.kda.gate import DecayGate
from k3.kernels.kda.gpu_state import read_state, write_state
from k3.kernels.kda.gpu_tile import gate_input, unit
from k3.kernels.launch import on_device, padded, program, tiles_of

COLUMNS = 32


@triton.jit
def _decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, z: tl.tensor, beta: tl.tensor, log_rate: tl.tensor,
    bias: tl.tensor, states: tl.tensor, rows: tl.tensor, cu_seqlens: tl.tensor, o: tl.tensor,
    UPDATE: tl.constexpr, BOUND: tl.constexpr, H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Without a bound, z is the log-decay itself."""
    keys, columns = tl.arange(0, KEY), program(2) * VALUE + tl.arange(0, VALUE)
    row = tl.load(rows + program(0))
    state = read_state(states, row, keys, columns, H, DK, DV)
    for token in range(tl.load(cu_seqlens + program(0)), tl.load(cu_seqlens + program(0) + 1)):
        index = token * H + program(1)
        query = unit(tl.load(q + index * DK + keys, keys < DK, other=0.0))[0] * DK**-0.5
        key = unit(tl.load(k + index * DK + keys, keys < DK, other=0.0))[0][:, None]
        g = tl.load(z + index * DK + keys, keys < DK, other=0.0).to(tl.float32)
        if BOUND is not None:
            level, rate = gate_input(g, log_rate, bias, keys, DK)
            g = BOUND * tl.sigmoid(rate * level)
        state *= tl.exp(g)[:, None]
        error = tl.load(v + index * DV + columns, columns < DV, other=0.0) - tl.sum(state * key, 0)
        state += key * (tl.load(beta + index) * error)[None, :]
        tl.store(o + index * DV + columns, tl.sum(state * query[:, None], 0), columns < DV)
    if UPDATE:
        write_state(states, row, keys, columns, H, DK, DV, state)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    beta: Tensor,
    gate: DecayGate,
    cu_seqlens: Tensor,
    carry: Carry,
) -> Tensor:
    (_, heads, dk), dv = q.shape, v.shape[2]
    inputs = (q, k, v, z if gate.bound else gate.log_decay(z), beta, gate.log_rate, gate.bias)
    o = torch.empty_like(v, memory_format=torch.contiguous_format)
    _decode[len(carry.rows), heads, triton.cdiv(dv, COLUMNS)](
        *(x.contiguous() for x in inputs), carry.buffer,
        on_device(carry.rows, q.device), tiles_of(cu_seqlens, 1, q.device).cu_seqlens, o,
        carry.update, gate.bound, heads, dk, dv, padded(dk), COLUMNS,
    )  # fmt: skip
    return o
