import torch
from torch import Tensor

from k3.kernels.native import call, dense


def sample(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(seeds), torch.empty_like(floors), torch.empty_like(floors)
    rows = (x.contiguous() for x in (temperatures, floors, seeds, positions))
    call("sample_tokens", *logits.shape, dense(logits), *rows, *results)
    return results
