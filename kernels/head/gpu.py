"""One program for each token. Each kernel writes y; or, given room for the logits' gradient, reads
y's gradient there and writes that."""

import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.head.reference import FLOOR
from k3.kernels.launch import padded, program

BLOCK = 8192


@triton.jit
def _logits(row: tl.tensor, columns: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < N, other=-float("inf")).to(tl.float32)


@triton.jit
def _log_sum_exp(row: tl.tensor, scale: float, N: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    top, total = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    for first in range(0, N, BLOCK):
        x = _logits(row, first + tl.arange(0, BLOCK), N) * scale
        higher = tl.maximum(top, tl.max(x))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
    return top + tl.log(total)


@triton.jit
def _log_probs(
    logits: tl.tensor, targets: tl.tensor, lse: tl.tensor, y: tl.tensor, dlogits: tl.tensor,
    scale: float, N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = program(0)
    row, target = logits + token * N, tl.load(targets + token)
    if dlogits is None:
        level = _log_sum_exp(row, scale, N, BLOCK)
        own = tl.load(row + target, (target >= 0) & (target < N), other=float("nan"))
        tl.store(lse + token, level)
        tl.store(y + token, own.to(tl.float32) * scale - level)
    else:
        d, level = tl.load(y + token) * scale, tl.load(lse + token)
        for first in range(0, N, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            p = tl.exp(_logits(row, columns, N) * scale - level)
            tl.store(
                dlogits + token * N + columns,
                d * (tl.where(columns == target, 1, 0) - p),
                columns < N,
            )


@triton.jit
def _log_acceptance(
    draft: tl.tensor, target: tl.tensor, sums: tl.tensor, y: tl.tensor, ddraft: tl.tensor,
    FLOOR: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """sums holds both log-sum-exps, the acceptance rate, and the draft's mass where it is lower."""
    token = program(0)
    ours, theirs, own = draft + token * N, target + token * N, sums + token * 4
    if ddraft is None:
        q_level, p_level = _log_sum_exp(ours, 1.0, N, BLOCK), _log_sum_exp(theirs, 1.0, N, BLOCK)
        rate, lower = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    else:
        q_level, p_level = tl.load(own), tl.load(own + 1)
        rate, lower = tl.load(own + 2), tl.load(own + 3)
        d = tl.where(rate < FLOOR, 0.0, tl.load(y + token) / tl.maximum(rate, FLOOR))
    for first in range(0, N, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        q, p = _logits(ours, columns, N) - q_level, _logits(theirs, columns, N) - p_level
        if ddraft is None:
            least = tl.exp(tl.minimum(q, p))
            rate += tl.sum(least)
            lower += tl.sum(tl.where(q <= p, least, 0.0))
        else:
            slope = tl.exp(q) * (tl.where(q <= p, 1.0, 0.0) - lower)
            tl.store(ddraft + token * N + columns, d * slope, columns < N)
    if ddraft is None:
        tl.store(own, q_level)
        tl.store(own + 1, p_level)
        tl.store(own + 2, rate)
        tl.store(own + 3, lower)
        tl.store(y + token, tl.log(tl.maximum(rate, FLOOR)))


def log_probs(logits: Tensor, targets: Tensor, scale: float, *results: Tensor | None) -> None:
    tokens, n = logits.shape
    _log_probs[tokens,](logits, targets, *results, scale, n, min(BLOCK, padded(n)), num_warps=8)


def log_acceptance(draft: Tensor, target: Tensor, _: float, *results: Tensor | None) -> None:
    tokens, n = draft.shape
    _log_acceptance[tokens,](draft, target, *results, FLOOR, n, min(BLOCK, padded(n)), num_warps=8)
