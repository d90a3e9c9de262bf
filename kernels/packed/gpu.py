"""All experts' products in one launch. A weight is decoded in registers, and never stored."""

import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import activation_dtype, padded, product, program, read, write
from k3.kernels.matmul.gpu import group_tile, most_tiles

COLUMNS = 64
"""Few, so that a decoding step's handful of experts still makes many programs."""


@triton.jit
def _elements(codes: tl.tensor) -> tl.tensor:
    """E2M1's bits, in the places that fp16 has for them, are its value times 2⁻¹⁴."""
    bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _weights(
    codes: tl.tensor, scales: tl.tensor, outputs: tl.tensor, step: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, DEPTH]: the inputs from `step · DEPTH` on."""
    pairs = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)
    blocks = step * (DEPTH // 32) + tl.arange(0, DEPTH // 32)
    both = read(codes, outputs, outputs < N, pairs, K // 2).to(tl.int32)
    exponents = read(scales, outputs, outputs < N, blocks, K // 32).to(tl.int32)
    # The largest exponent stands for NaN, which needs a bit in the mantissa.
    powers = (exponents << 23 | (exponents + 1) >> 8).to(tl.float32, bitcast=True)
    values = tl.join(_elements(both), _elements(both >> 4))
    values = tl.reshape(values, outputs.shape[0], DEPTH // 32, 32) * powers[:, :, None]
    return tl.reshape(values, outputs.shape[0], DEPTH)


@triton.jit
def _product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, y: tl.tensor, offsets: tl.tensor,
    GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, across = program(0) // tl.cdiv(N, COLUMNS), program(0) % tl.cdiv(N, COLUMNS)
    group, first, end = group_tile(tile, offsets, GROUPS, ROWS)
    if first >= end:
        return
    rows, outputs = first + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    codes += group * N * (K // 2)
    scales += group * N * (K // 32)
    # The weights stand on the left, where a tensor core takes its operand from registers.
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(tl.cdiv(K, DEPTH)):
        inputs = read(x, rows, rows < end, step * DEPTH + tl.arange(0, DEPTH), K)
        weights = _weights(codes, scales, outputs, step, N, K, DEPTH)
        total += product(weights, tl.trans(inputs), x.dtype.element_ty)
    write(y, rows, rows < end, outputs, N, tl.trans(total))


def packed_linear(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    x, offsets = x.to(activation_dtype(x)).contiguous(), offsets.to(x.device, non_blocking=True)
    (rows, k), (groups, n, _) = x.shape, codes.shape
    y, depth = x.new_empty(rows, n), 256 // x.dtype.itemsize
    size = min(depth, padded(2 * rows // groups))
    _product[most_tiles(rows, groups, size) * triton.cdiv(n, COLUMNS),](
        x, codes.contiguous(), scales.contiguous(), y, offsets, groups, n, k,
        size, COLUMNS, depth, num_warps=8 if size == depth else 4, num_stages=2,
    )  # fmt: skip
    return y
