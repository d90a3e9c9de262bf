from torch import Tensor

from k3.kernels.head.reference import FLOOR
from k3.kernels.native import call


def log_probs(logits: Tensor, targets: Tensor, scale: float, *results: Tensor | None) -> None:
    # C++ would read and write wherever a target points.
    if targets.numel() and not 0 <= int(targets.min()) <= int(targets.max()) < logits.shape[1]:
        raise IndexError(f"a target lies outside the vocabulary of {logits.shape[1]}")
    call("log_probs", *logits.shape, scale, logits, targets, *results)


def log_acceptance(draft: Tensor, target: Tensor, _: float, *results: Tensor | None) -> None:
    call("log_acceptance", *draft.shape, FLOOR, draft, target, *results)
