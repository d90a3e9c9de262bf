"""The groups of processes that train one model together."""

from dataclasses import dataclass

from torch import Tensor, distributed


@dataclass(frozen=True)
class Mesh:
    """One process by default, where every reduction is the identity."""

    data: distributed.ProcessGroup | None = None
    """Ranks that hold the same weights and see different examples."""

    def sum(self, x: Tensor) -> Tensor:
        if self.data is not None:
            distributed.all_reduce(x, distributed.ReduceOp.SUM, self.data)
        return x

    def max(self, x: Tensor) -> Tensor:
        if self.data is not None:
            distributed.all_reduce(x, distributed.ReduceOp.MAX, self.data)
        return x
