"""How a step's tokens fall on a site's ranks."""

from dataclasses import dataclass
from typing import Self

from k3.config.compute import Compute
from k3.launch.sizing.workload import Workload


@dataclass(frozen=True)
class Split:
    batches: int
    """Micro-batches that a rank works through in a step."""
    tokens: int
    """A rank's tokens in one of them."""

    @classmethod
    def of(cls, load: Workload, compute: Compute) -> Self:
        """A sequence is never cut, so a long one makes a micro-batch of its own."""
        parallel, longest = compute.parallel, min(load.longest, load.tokens)
        lane = max(longest, -(-load.tokens // (parallel.data * parallel.expert)))
        batches = -(-lane // max(longest, compute.micro_batch_tokens))
        # A pipeline gets a micro-batch for each of its ranks, if there are sequences enough.
        batches = max(batches, min(parallel.pipeline, lane // longest))
        return cls(batches, -(-max(longest, lane // batches) // parallel.context))
