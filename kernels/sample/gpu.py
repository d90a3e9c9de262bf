"""One program reads a row's logits once, for the token, its log-probability and the entropy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import padded, program
from k3.kernels.transfer import upload

BLOCK = 2048


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser; mirrors reference.py."""
    x &= 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    """−log(1 − u). The draws that win have a small u, which 1 − u would round away."""
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(1 - u))


@triton.jit
def _sample(
    logits: tl.tensor, temperatures: tl.tensor, floors: tl.tensor, seeds: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor, log_probs: tl.tensor, entropies: tl.tensor,
    N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = program(0)
    logits += row * N
    temperature, floor = tl.load(temperatures + row), tl.load(floors + row)
    scale = 1 / tl.where(temperature == 0, 1.0, temperature)
    first = _mix(tl.load(seeds + row) ^ _mix(tl.load(positions + row)))
    second = _mix((tl.load(seeds + row) >> 32) + first)
    # With s = (logit − top) / temperature: Σ exp s, Σ s exp s, and the best s − log E.
    top, total, mean = tl.full([], -1e30, tl.float32), 0.0, 0.0
    best, token = tl.full([], -float("inf"), tl.float32), 0
    for start in range(0, N, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < N, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        shift, s = (top - higher) * scale, (x - higher) * scale
        p = tl.exp(s)
        mean = (mean + shift * total) * tl.exp(shift) + tl.sum(p * tl.where(p > 0, s, 0.0))
        top, total = higher, total * tl.exp(shift) + tl.sum(p)
        noise = tl.log(_exponential(_mix(_mix(ids + first) ^ second)))
        scores = tl.where(x < floor, -float("inf"), tl.where(temperature == 0, s, s - noise))
        score, place = tl.max(scores, 0, return_indices=True)
        token = tl.where(score > best + shift, start + place, token)
        best = tl.maximum(score, best + shift)
    own = tl.load(logits + token).to(tl.float32)
    tl.store(tokens + row, token)
    tl.store(log_probs + row, (own - top) * scale - tl.log(total))
    tl.store(entropies + row, tl.log(total) - mean / total)


def sample(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, size = logits.shape
    settings = (temperatures, floors, seeds, positions)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    log_probs, entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _sample[rows,](
        logits.contiguous(), *(upload(x.contiguous(), logits.device) for x in settings),
        tokens, log_probs, entropies, size, min(BLOCK, padded(size)), num_warps=8,
    )  # fmt: skip
    return tokens, log_probs, entropies
