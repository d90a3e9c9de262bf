"""RMSNorm, with an optional sigmoid gate on its output."""

from typing import Any

import torch
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense, partial_sums, run
from k3.kernels.rms_norm import reference


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gate: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        ctx.sizes = (x.numel() // weight.numel(), weight.numel(), float(eps))
        y = torch.empty_like(x)
        call("rms_norm_forward", *ctx.sizes, x, weight, gate, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), partial_sums(*ctx.sizes[:2])
        dgate = None if gate is None else torch.empty_like(gate)
        call("rms_norm_backward", *ctx.sizes, x, weight, gate, dense(dy), dx, dweight, dgate)
        return dx, dweight.sum(0), None, dgate


def rms_norm_cpu(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    return run(_RMSNorm, dense(x), dense(weight), eps, None if gate is None else dense(gate))


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """x, gate: [..., d], weight: [d]. Computes in fp32."""
    if use_native(x):
        return rms_norm_cpu(x, weight, eps, gate)
    if use_triton(x):
        from k3.kernels.rms_norm import gpu

        return gpu.rms_norm(x, weight, eps, gate)
    return reference.rms_norm(x, weight, eps, gate)
