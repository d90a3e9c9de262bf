"""Seeded sampling: the token with the largest p / E wins, E being exponential noise.

A token's noise is a hash of the seed, the position and its id. So a sample does not depend on its
batch, and two close distributions that share the noise mostly draw the same token.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.kernels.dispatch import use_native, use_triton
from k3.kernels.native import call, dense
from k3.kernels.sample import reference


def sample_cpu(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(seeds), torch.empty_like(floors), torch.empty_like(floors)
    rows = (x.contiguous() for x in (temperatures, floors, seeds, positions))
    call("sample_tokens", *logits.shape, dense(logits), *rows, *results)
    return results


def sample_arrays(
    logits: Tensor,
    temperatures: NDArray[np.float32],
    seeds: NDArray[np.int64],
    positions: NDArray[np.int64],
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
    """`sample_cpu` without floors. For a small vocabulary, making tensors would take longer."""
    results = np.empty_like(seeds), np.empty_like(temperatures), np.empty_like(temperatures)
    settings = (temperatures, None, seeds, positions)
    call("sample_tokens", *logits.shape, dense(logits), *settings, *results)
    return results


def sample(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """logits: [rows, vocabulary]; the rest are [rows], in fp32 or int64, and may be on the CPU.

    No logit below its floor is drawn, and a temperature of 0 is greedy. Returns the tokens, their
    log-probabilities and the entropies; those two ignore the floor, and when greedy are at 1.
    """
    arguments = (logits, temperatures, floors, seeds, positions)
    if use_native(logits):
        return sample_cpu(*arguments)
    if use_triton(logits):
        from k3.kernels.sample import gpu

        return gpu.sample(*arguments)
    return reference.sample(*arguments)
