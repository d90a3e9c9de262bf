"""RMSNorm, with an optional sigmoid gate on its output."""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.rms_norm import cpu, reference


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """x, gate: [..., d], weight: [d]. Computes and returns fp32."""
    operation = cpu.rms_norm if use_native(x) else reference.rms_norm
    return operation(x, weight, eps, gate)
