"""What a recurrent operation remembers between calls."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Carry:
    """Sequence `i` starts from `buffer[rows[i]]`, and leaves its end there if `update` is set.

    For inference: no gradient flows through it. `buffer` is contiguous fp32; `rows` is on the CPU,
    or in a CUDA graph beside it.
    """

    buffer: Tensor
    rows: Tensor
    update: bool = True
