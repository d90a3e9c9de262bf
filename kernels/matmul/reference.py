import torch
from torch import Tensor
from torch.nn import functional as F


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    groups = x.split(offsets.diff().tolist())
    return torch.cat([F.linear(rows, w) for rows, w in zip(groups, weight.unbind(), strict=True)])
