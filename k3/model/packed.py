"""Frozen experts that stay MXFP4 in memory, at 4.25 bits a weight."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from k3.errors import UserError
from k3.kernels.matmul import grouped_linear
from k3.kernels.mx.reference import BLOCK
from k3.kernels.packed import packed_linear
from k3.model.moe import StackedLinear
from k3.quant import pack_mxfp4, unpack_mxfp4

PIECE_WEIGHTS = 1 << 24
"""The most weights that exist in fp32 at a time, unless one expert has more."""


class PackedStack(nn.Module):
    """Stands in for a `StackedLinear`."""

    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        """weight: [experts, out, in]; on the meta device only its shape counts."""
        super().__init__()
        *rows, inputs = self.shape = weight.shape
        if inputs % BLOCK:
            raise UserError(f"MXFP4 needs experts' sizes in multiples of {BLOCK}, not {inputs}")
        for name, columns in (("weight_packed", inputs // 2), ("weight_scale", inputs // BLOCK)):
            self.register_buffer(name, weight.new_empty(*rows, columns, dtype=torch.uint8))
        if not weight.is_meta:
            self.store(weight.__getitem__)

    def store(self, matrices: Callable[[slice], Tensor]) -> None:
        for piece in pieces(self.shape):
            self.weight_packed[piece], self.weight_scale[piece] = pack_mxfp4(matrices(piece))

    def unpack(self, piece: slice) -> Tensor:
        return unpack_mxfp4(self.weight_packed[piece], self.weight_scale[piece])

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        if x.requires_grad:
            return piecewise_linear(x, offsets, self.shape, self.unpack)
        return packed_linear(x, self.weight_packed, self.weight_scale, offsets)


def pack_experts(model: nn.Module) -> None:
    # By name, so that nothing keeps a stack alive once it is replaced.
    for name in [n for n, module in model.named_modules() if isinstance(module, StackedLinear)]:
        model.set_submodule(name, PackedStack(model.get_parameter(f"{name}.weight")))


def pieces(shape: torch.Size) -> list[slice]:
    """Runs of experts, out of a stack of `shape`: [experts, out, in]."""
    step = max(1, PIECE_WEIGHTS // shape[1:].numel())
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def piecewise_linear(
    x: Tensor, offsets: Tensor, shape: torch.Size, matrices: Callable[[slice], Tensor]
) -> Tensor:
    """`grouped_linear` with matrices that are made a piece at a time, and again for backward."""

    def product(rows: Tensor, piece: slice) -> Tensor:
        within = offsets[piece.start : piece.stop + 1] - offsets[piece.start]
        return grouped_linear(rows, matrices(piece), within)

    bounds, runs = offsets.tolist(), pieces(shape)
    groups = torch.split(x, [bounds[piece.stop] - bounds[piece.start] for piece in runs])
    products = [
        checkpoint(product, rows, piece, use_reentrant=False, preserve_rng_state=False)
        if torch.is_grad_enabled()
        else product(rows, piece)
        for rows, piece in zip(groups, runs, strict=True)
        if len(rows)
    ]
    return torch.cat(products) if products else x.new_empty(0, shape[1])
