"""SiTU-GLU: β₁ tanh(gate / β₁) · sigmoid(gate) · β₂ tanh(up / β₂)."""

from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.situ_glu import cpu, reference


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """gate, up: [tokens, hidden]. Computes in fp32."""
    if use_native(gate):
        return cpu.situ_glu(gate, up, gate_cap, up_cap)
    if use_triton(gate):
        from k3.kernels.situ_glu import gpu

        return gpu.situ_glu(gate, up, gate_cap, up_cap)
    return reference.situ_glu(gate, up, gate_cap, up_cap)
