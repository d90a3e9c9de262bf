import torch
import triton
import triton.language as tl
from torch import Tensor

from k3.kernels.launch import by_rows, grid, program
from k3.kernels.route.reference import BINS, histogram_range


@triton.jit
def _route(
    scores: tl.tensor, bias: tl.tensor, low: tl.tensor, width: tl.tensor,
    experts: tl.tensor, loads: tl.tensor, histogram: tl.tensor, count: tl.int64,
    CHOSEN: tl.constexpr, BINS: tl.constexpr,
    N: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = program(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = rows < count
    places, mask = grid(rows, inside, columns, N)
    own = tl.load(scores + places, mask, other=0.0)
    biased = own + tl.load(bias + columns, columns < N, other=0.0)[None, :]
    # A NaN counts as the lowest number, so that a diverged model still names distinct experts.
    biased = tl.where(columns[None, :] < N, tl.where(biased > -3e38, biased, -3e38), -float("inf"))
    for j in range(CHOSEN):
        best = tl.argmax(biased, 1)
        tl.store(experts + rows * CHOSEN + j, best, inside)
        tl.atomic_add(loads + best, 1, inside, sem="relaxed")
        biased = tl.where(columns[None, :] == best[:, None], -float("inf"), biased)
    if histogram is not None:
        place = (tl.max(biased, 1, keep_dims=True) - own - tl.load(low)) / tl.load(width)
        bins = tl.where(place > 0, tl.minimum(place, BINS - 1), 0).to(tl.int32)
        tl.atomic_add(histogram + columns[None, :] * BINS + bins, 1, mask, sem="relaxed")


def route(
    scores: Tensor, bias: Tensor, chosen: int, histogram: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, count), shape = scores.shape, by_rows(len(bias))
    experts = scores.new_empty((tokens, chosen), dtype=torch.int64)
    loads = experts.new_zeros(count, dtype=torch.int32)
    counts = loads.new_zeros(count, BINS) if histogram else None
    span = histogram_range(bias) if histogram else (None, None)
    _route[triton.cdiv(tokens, shape["ROWS"]),](
        scores.contiguous(), bias, *span, experts, loads, counts, tokens, chosen, BINS, **shape
    )
    return experts, loads.long(), None if counts is None else counts.long()
