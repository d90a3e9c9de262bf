import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import program, read, write
from k3.kernels.mx.reference import BLOCK, Element

ROWS = 128


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _round(
    x: tl.tensor, y: tl.tensor, blocks: tl.int64, MANTISSA_BITS: tl.constexpr,
    MIN_EXPONENT: tl.constexpr, MAX_EXPONENT: tl.constexpr, LARGEST: tl.constexpr,
    ROUND_UP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    values = read(x, rows, rows < blocks, columns, BLOCK).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    top = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
    exponent = tl.maximum(((top + ROUND_UP) >> 23) - MAX_EXPONENT, 0) - 127
    magnitude = tl.abs(values) * _power_of_two(-exponent)
    magnitude = tl.where(magnitude > LARGEST, LARGEST, magnitude)
    # Adding a number whose last bit is one step of the element rounds to nearest, ties to even.
    own = tl.maximum((magnitude.to(tl.int32, bitcast=True) >> 23) - 127, MIN_EXPONENT)
    rounder = _power_of_two(own + 23 - MANTISSA_BITS)
    # In two factors, since the smallest scale, 2⁻¹²⁷, is not a normal number.
    rounded = ((magnitude + rounder) - rounder) * 0.5 * _power_of_two(exponent + 1)
    signed = rounded.to(tl.int32, bitcast=True) | (bits >> 31 << 31)
    write(y, rows, rows < blocks, columns, BLOCK, signed.to(tl.float32, bitcast=True))


def round_mx(x: Tensor, element: Element) -> Tensor:
    x, blocks = x.contiguous(), x.numel() // BLOCK
    y = torch.empty_like(x)
    _round[triton.cdiv(blocks, ROWS),](x, y, blocks, *element, BLOCK, ROWS)
    return y
