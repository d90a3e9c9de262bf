from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import program
from k3.kernels.native import run

BLOCK = 2048


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The series keeps the relative error small near 0, where the closed form cancels."""
    s = x * x
    series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _situ_glu(
    gate: tl.tensor, up: tl.tensor, y: tl.tensor, dgate: tl.tensor, dup: tl.tensor, count: tl.int64,
    GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y; or, given `dgate` and `dup`, reads its gradient there and writes theirs."""
    places = program(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    raw = tl.load(gate + places, inside, other=0.0).to(tl.float32)
    g, opened = _tanh(raw / GATE_CAP), tl.sigmoid(raw)
    u = _tanh(tl.load(up + places, inside, other=0.0).to(tl.float32) / UP_CAP)
    if dgate is None:
        tl.store(y + places, GATE_CAP * UP_CAP * g * opened * u, inside)
    else:
        d = tl.load(y + places, inside, other=0.0).to(tl.float32) * opened
        tl.store(dgate + places, d * UP_CAP * u * (1 - g * g + GATE_CAP * g * (1 - opened)), inside)
        tl.store(dup + places, d * GATE_CAP * g * (1 - u * u), inside)


def _launch(caps: tuple[float, float], gate: Tensor, *others: Tensor | None) -> None:
    _situ_glu[triton.cdiv(gate.numel(), BLOCK),](gate, *others, gate.numel(), *caps, BLOCK)


class _SiTUGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, caps: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.caps, y = caps, torch.empty_like(gate)
        _launch(caps, gate, up, y, None, None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        _launch(ctx.caps, gate, up, dy.contiguous(), dgate, dup)
        return dgate, dup, None


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    return run(_SiTUGLU, gate.contiguous(), up.contiguous(), (float(gate_cap), float(up_cap)))
