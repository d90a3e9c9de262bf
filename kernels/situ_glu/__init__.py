"""SiTU-GLU: β₁ tanh(gate / β₁) · sigmoid(gate) · β₂ tanh(up / β₂)."""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.situ_glu import cpu, reference


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """gate, up: [tokens, hidden]. Computes and returns fp32."""
    operation = cpu.situ_glu if use_native(gate) else reference.situ_glu
    return operation(gate, up, gate_cap, up_cap)
