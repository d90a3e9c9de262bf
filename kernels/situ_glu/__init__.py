"""SiTU-GLU: β₁ tanh(gate / β₁) · sigmoid(gate) · β₂ tanh(up / β₂)."""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense, run
from k3.kernels.situ_glu import reference


class _SiTUGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.sizes = (gate.numel(), float(gate_cap), float(up_cap))
        y = torch.empty_like(gate)
        call("situ_glu_forward", *ctx.sizes, gate, up, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        call("situ_glu_backward", *ctx.sizes, gate, up, dense(dy), dgate, dup)
        return dgate, dup, None, None


def situ_glu_cpu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    return run(_SiTUGLU, dense(gate), dense(up), gate_cap, up_cap)


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """gate, up: [tokens, hidden]. Computes in fp32."""
    if use_native(gate):
        return situ_glu_cpu(gate, up, gate_cap, up_cap)
    if use_triton(gate):
        from k3.kernels.situ_glu import gpu

        return gpu.situ_glu(gate, up, gate_cap, up_cap)
    return reference.situ_glu(gate, up, gate_cap, up_cap)
