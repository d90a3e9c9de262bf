import torch
from torch import Tensor

FLOOR = 1e-30
"""The least acceptance rate, which keeps its logarithm finite."""


def log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scaled = logits.float() / temperature
    return -torch.nn.functional.cross_entropy(scaled, targets, reduction="none")


def log_acceptance(draft: Tensor, target: Tensor) -> Tensor:
    p = target.detach().float().softmax(-1)
    return draft.float().softmax(-1).clamp(max=p).sum(-1).clamp(min=FLOOR).log()
