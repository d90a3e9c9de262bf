import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5
LEAST_NORM = 1e-12
"""A smaller block fades out. An idle expert's momentum decays until its squares underflow, and a
norm that came out too small would make the iteration diverge."""


def orthogonalize(x: Tensor) -> Tensor:
    """Under autocast the products are in bf16, which the iteration tolerates."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    (a, b, c), dtype = COEFFICIENTS, x.dtype
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=LEAST_NORM)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(dtype)
