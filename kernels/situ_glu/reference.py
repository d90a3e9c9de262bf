from torch import Tensor


def situ_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    gate, up = gate.float(), up.float()
    return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
