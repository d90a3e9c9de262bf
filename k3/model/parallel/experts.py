"""Expert parallelism, by MoonEP's plan."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from k3.model.basic import take_parts
from k3.model.moe import Experts, PackedStack, StackedLinear
from k3.model.parallel.mesh import RankGroup, RowCounts, exchange

# MoonEP's plan: which rank computes which token-expert pairs, so that all compute as many.

Counts = NDArray[np.int64]


def plan(loads: Counts, ranks: int) -> Counts:
    """loads: [experts], of all ranks' tokens -> [ranks, experts]: the pairs that each computes.

    Rank r is home to the r-th run of E/R experts. An underloaded rank is filled completely from one
    overloaded rank, which may be underloaded after that; so it borrows at most E/R experts. If the
    pairs do not divide evenly, the first ranks get one more.
    """
    own = len(loads) // ranks
    homes = np.arange(len(loads)) // own
    work = np.where(homes == np.arange(ranks)[:, None], loads, 0)
    even, spare = divmod(int(loads.sum()), ranks)
    excess = work.sum(1) - even - (np.arange(ranks) < spare)
    while excess.any():
        borrower, lender = excess.argmin(), excess.argmax()
        wanted = -excess[borrower]
        # The busiest experts first, since each one that is borrowed costs its weights in traffic.
        experts = lender * own + np.argsort(-work[lender, homes == lender], kind="stable")
        taken = np.diff(np.minimum(work[lender, experts].cumsum(), wanted), prepend=0)
        work[lender, experts] -= taken
        work[borrower, experts] += taken
        excess[lender] -= wanted
        excess[borrower] = 0
    return work


def transfers(counts: Counts, work: Counts, rank: int) -> tuple[Counts, Counts]:
    """The pairs that `rank` sends to each rank, and those that it receives from each.

    counts: the pairs that each rank's tokens make; work: the plan. All four are [ranks, experts].
    An expert's pairs stand in line by their rank, and the ranks take theirs from the front.
    """

    def overlap(mine: Counts, theirs: Counts) -> Counts:
        end, ends = mine.cumsum(0)[rank], theirs.cumsum(0)
        shared: Counts = np.minimum(end, ends) - np.maximum(end - mine[rank], ends - theirs)
        return shared.clip(min=0)

    return overlap(counts, work), overlap(work, counts)


# Routed experts that are spread over ranks, and compute by MoonEP's plan.

M = TypeVar("M", bound=nn.Module)


class SpreadExperts(Experts):
    """Holds this rank's run of the experts, and computes as if it held them all."""

    def __init__(self, experts: Experts, group: RankGroup, own: range) -> None:
        """For experts on the meta device."""
        super().__init__(0, 0, 0, experts.caps)
        tensors = {name: t[own.start : own.stop] for name, t in experts.named_buffers()}
        for name, weight in experts.named_parameters():
            tensors[name] = nn.Parameter(weight[own.start : own.stop].clone(), weight.requires_grad)
        take_parts(self, _holding(experts, tensors))
        self.group, self.rounds_inputs = group, experts.rounds_inputs

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        group, device = self.group, x.device
        counts = group.stack(offsets.diff().to(device)).cpu().numpy()
        work = plan(counts.sum(0), group.size)
        sent, received = transfers(counts, work, group.rank)
        ranks, homes = np.arange(group.size), np.arange(work.shape[1]) * group.size // work.shape[1]
        at_home = homes == group.rank
        borrows = (work > 0) & (homes != ranks[:, None])
        borrowed, lent = borrows[group.rank], borrows[:, at_home]

        pairs = RowCounts(sent.sum(1).tolist(), received.sum(1).tolist())
        loans = RowCounts(
            lent.sum(1).tolist(), np.bincount(homes[borrowed], minlength=group.size).tolist()
        )
        by_rank = _order(np.tile(ranks, len(homes)), sent.T, device)
        lent_experts = torch.as_tensor(lent.nonzero()[1].copy(), device=device)
        state = dict(self.named_parameters()) | dict(self.named_buffers())
        # The way back of this exchange sums a borrowed expert's gradients on its home rank.
        x, *guests = exchange(
            group,
            (x.index_select(0, by_rank), pairs),
            *((tensor.index_select(0, lent_experts), loans) for tensor in state.values()),
        )

        places = np.arange(len(homes)) + len(homes) * ~at_home
        by_expert = _order(np.tile(places, group.size), received, device)
        holders = (self, _holding(self, dict(zip(state, guests, strict=True))))
        loads = (work[group.rank, at_home], work[group.rank, borrowed])
        inputs = x.index_select(0, by_expert).split([int(load.sum()) for load in loads])
        outputs = [
            Experts.forward(holder, rows, offsets.new_tensor([0, *load.cumsum()]))
            for holder, rows, load in zip(holders, inputs, loads, strict=True)
            if len(rows)
        ]
        (y,) = exchange(group, (_restore(torch.cat(outputs), by_expert), pairs.back))
        return _restore(y, by_rank)


def _order(keys: Counts, counts: Counts, device: torch.device) -> Tensor:
    """What sorts rows that come in runs of `counts`, each run with its key."""
    repeats = torch.as_tensor(counts.flatten(), device=device)
    rows = torch.as_tensor(keys, device=device).repeat_interleave(
        repeats, output_size=int(counts.sum())
    )
    return rows.argsort(stable=True)


def _restore(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


def _holding(module: M, tensors: Mapping[str, Tensor], prefix: str = "") -> M:
    """The same module for other experts, be it plain, packed, or with adapters."""
    twin = object.__new__(type(module))  # Under FSDP2, `copy` would call the constructor.
    vars(twin).update(vars(module))
    vars(twin).update(
        _parameters={name: tensors[prefix + name] for name in module._parameters},
        _buffers={name: tensors[prefix + name] for name in module._buffers},
        _modules={n: _holding(m, tensors, f"{prefix}{n}.") for n, m in module.named_children()},
    )
    if isinstance(twin, StackedLinear):
        twin.held = None
    elif isinstance(twin, PackedStack):
        twin.shape = torch.Size([len(twin.weight_packed), *twin.shape[1:]])
    return twin
