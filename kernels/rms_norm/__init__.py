"""RMSNorm, with an optional sigmoid gate on its output."""

from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.rms_norm import cpu, reference


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """x, gate: [..., d], weight: [d]. Computes in fp32."""
    if use_native(x):
        return cpu.rms_norm(x, weight, eps, gate)
    if use_triton(x):
        from k3.kernels.rms_norm import gpu

        return gpu.rms_norm(x, weight, eps, gate)
    return reference.rms_norm(x, weight, eps, gate)
