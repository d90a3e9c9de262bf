"""Dense, grouped and batched matrix products. On a GPU the dense ones are cuBLAS's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.matmul import reference
from k3.kernels.native import bf16_unit, call, dense

PANELS = 2
"""A format of cpu.cpp."""
HELD_WEIGHTS = 2**28
"""The most weights of which `holding` keeps a second copy on a CPU."""

_held: dict[int, Tensor | None] = {}
"""By a weight's id, once it has been needed: its panels on a CPU, its bf16 copy on a GPU."""


@contextmanager
def holding(weights: Sequence[Tensor]) -> Iterator[None]:
    """While these weights stand still, each is laid out for the product once, not in every call.

    For a decoded token that takes several times as long as the product itself. On a GPU the layout
    is autocast's type, and is kept only if autocast is on as the hold begins.
    """
    if any(w.is_cuda for w in weights):
        keeps = torch.is_autocast_enabled("cuda")
    else:
        keeps = sum(w.numel() for w in weights) <= HELD_WEIGHTS
    own = [id(w) for w in weights] if keeps else []
    _held.update(dict.fromkeys(own))
    try:
        yield
    finally:
        for key in own:
            _held.pop(key, None)


def held_copies(weights: Iterable[Tensor]) -> list[Tensor]:
    return [copy for w in weights if (copy := _held.get(id(w))) is not None]


def gpu_autocast_dtype(x: Tensor) -> torch.dtype | None:
    enabled = x.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if enabled else None


def cast_once(weight: Tensor) -> Tensor:
    """What autocast would make of a held weight on a GPU. Any other stays as it is."""
    dtype = gpu_autocast_dtype(weight)
    if dtype is None or id(weight) not in _held or torch.is_grad_enabled():
        return weight
    if (copy := _held[id(weight)]) is None:
        copy = _held[id(weight)] = weight.to(dtype)
    return copy


def pack_panels(weight: Tensor) -> Tensor:
    """[out, in], or a stack of those -> [groups, room, in], in the order that a product reads."""
    groups, n, k = (1, *weight.shape)[-3:]
    panels = torch.empty(groups, room := -(-n // 64) * 64, k)
    call("pack_panels", groups, n, k, room, dense(weight), panels)
    return panels


def held_panels(weight: Tensor) -> Tensor | None:
    """None for a weight that is not held."""
    if id(weight) in _held and _held[id(weight)] is None:
        _held[id(weight)] = pack_panels(weight)
    return _held.get(id(weight))


def _unrecorded(x: Tensor, weight: Tensor, offsets: Tensor | None, bf16: bool) -> Tensor:
    if bf16 or (panels := held_panels(weight)) is None:
        return _product(x, dense(weight), offsets, bf16, transposed=True)
    (rows, k), (groups, room, depth), n = x.shape, panels.shape, weight.shape[-2]
    if depth != k:
        raise ValueError(f"cannot multiply {rows} × {k} by {depth} × {n}")
    out = x.new_empty((rows, n))
    call("grouped_product", PANELS, groups, offsets, rows, n, k, x, panels, room * k, 1, k, 0, out)
    return out


def _product(
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None,
    bf16: bool,
    transposed: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """a: [rows, k], contiguous; b: [k, n] or its transpose, and with offsets a stack of those."""
    rows, k = a.shape
    groups, depth, n = (1, *b.shape)[-3:]
    between, down, across = (0, *b.stride())[-3:]
    if transposed:
        depth, n, down, across = n, depth, across, down
    if depth != k:
        raise ValueError(f"cannot multiply {rows} × {k} by {depth} × {n}")
    out = a.new_empty((rows, n)) if onto is None else onto
    strided = (b, between, down, across)
    call("grouped_product", bf16, groups, offsets, rows, n, k, a, *strided, onto is not None, out)
    return out


def _outer(dy: Tensor, x: Tensor, offsets: Tensor | None, bf16: bool, weight: Tensor) -> Tensor:
    dweight = weight.new_empty(weight.shape)
    groups = 1 if offsets is None else len(weight)
    call("grouped_outer", bf16, groups, offsets, *dy.shape, x.shape[1], dy, x, dweight)
    return dweight


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offsets: Tensor | None, bf16: bool, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, offsets, *weights)
        ctx.bf16 = bf16
        return tuple(_product(x, weight, offsets, bf16, transposed=True) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, offsets, *weights = ctx.saved_tensors
        dx, dweights = None, []
        for dy, weight, trains in zip(dys, weights, ctx.needs_input_grad[3:], strict=True):
            dy = dense(dy)
            if ctx.needs_input_grad[0]:
                dx = _product(dy, weight, offsets, ctx.bf16, onto=dx)
            dweights.append(_outer(dy, x, offsets, ctx.bf16, weight) if trains else None)
        return dx, None, None, *dweights


def linears_cpu(
    x: Tensor, weights: Sequence[Tensor], offsets: Tensor | None, bf16: bool
) -> Sequence[Tensor]:
    x = dense(x)
    if not torch.is_grad_enabled():
        return [_unrecorded(x, weight, offsets, bf16) for weight in weights]
    function: type[torch.autograd.Function] = _Linears
    products: Sequence[Tensor] = function.apply(x, offsets, bf16, *map(dense, weights))
    return products


def batched_cpu(a: Tensor, b: Tensor) -> Tensor:
    count, m, k = a.shape
    offsets = torch.arange(count + 1) * m
    b = b.float() if 1 in b.stride()[1:] else dense(b)
    return _product(dense(a).view(-1, k), b, offsets, False).view(count, m, -1)


def _bf16() -> bool:
    """The C++ products then round their operands, on a processor that multiplies bf16 itself."""
    return torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, in], weight: [out, in] -> [tokens, out]."""
    return linears(x, [weight])[0]


def linears(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """`linear` with each of the weights."""
    # AMX's matrix units, which PyTorch reaches, are several times faster than vectors.
    if use_native(x) and x.dim() == 2 and not (_bf16() and bf16_unit() == "amx"):
        return linears_cpu(x, weights, None, _bf16())
    return [F.linear(x, cast_once(weight)) for weight in weights]


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` in fp32, whatever the site's precision."""
    if use_native(x):
        return linears_cpu(x, [weight], None, False)[0]
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight)


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Rows `offsets[g]:offsets[g + 1]` of x: [rows, in] meet weight[g]: [out, in]."""
    if use_native(x):
        return linears_cpu(x, [weight], offsets, _bf16())[0]
    if use_triton(x):
        from k3.kernels.matmul import gpu

        return gpu.grouped_linear(x, weight, offsets)
    return reference.grouped_linear(x, weight, offsets)


def batched(a: Tensor, b: Tensor) -> Tensor:
    """a: [batch, m, k], b: [batch, k, n] -> [batch, m, n], without a gradient."""
    return batched_cpu(a, b) if use_native(a) else torch.bmm(a, b)
