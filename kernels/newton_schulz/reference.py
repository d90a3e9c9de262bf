import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5


def orthogonalize(x: Tensor) -> Tensor:
    """Under autocast the products are in bf16, which the iteration tolerates."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    (a, b, c), dtype = COEFFICIENTS, x.dtype
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(dtype)
