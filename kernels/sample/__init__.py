"""Seeded sampling: the token with the largest p / E wins, E being exponential noise.

A token's noise is a hash of the seed, the position and its id. So a sample does not depend on its
batch, and two close distributions that share the noise mostly draw the same token.
"""

from torch import Tensor

from k3.kernels.dispatch import use_native
from k3.kernels.sample import cpu, reference


def sample(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """logits: [rows, vocabulary]; the rest are [rows], on the CPU, in fp32 or int64.

    No logit below its floor is drawn, and a temperature of 0 is greedy. Returns the tokens, their
    log-probabilities and the entropies; those two ignore the floor, and when greedy are at 1.
    """
    operation = cpu.sample if use_native(logits) else reference.sample
    return operation(logits, temperatures, floors, seeds, positions)
