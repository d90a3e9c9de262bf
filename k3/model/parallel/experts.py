"""Expert parallelism, by MoonEP's plan, with the exchanges behind the experts' own work."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn

from k3.kernels.pairs import gather, sort_pairs, spread
from k3.model.basic import MLP, glu, take_parts
from k3.model.moe import Experts, LatentMoE, PackedStack, Routing, StackedLinear
from k3.model.parallel.mesh import Exchange, RankGroup, RowCounts

# MoonEP's plan: which rank computes which token-expert pairs, so that all compute as many.
# The device has only a few milliseconds of work meanwhile, so this keeps to the cells that are set.

Counts = NDArray[np.int64]


def plan(loads: Counts, ranks: int) -> Counts:
    """loads: [experts], of all ranks' tokens -> [ranks, experts]: the pairs that each computes.

    Rank r is home to the r-th run of E/R experts. An underloaded rank is filled completely from one
    overloaded rank, which may be underloaded after that; so it borrows at most E/R experts. If the
    pairs do not divide evenly, the first ranks get one more.
    """
    work, own = _at_home(loads, ranks), len(loads) // ranks
    even, spare = divmod(int(loads.sum()), ranks)
    excess = loads.reshape(ranks, own).sum(1) - even - (np.arange(ranks) < spare)
    while wanted := -int(excess[borrower := excess.argmin()]):
        lender = excess.argmax()
        excess[lender] -= wanted
        excess[borrower] = 0
        left = work[lender, lender * own : (lender + 1) * own]
        while wanted:
            # The busiest first, since each expert that is borrowed costs its weights in traffic.
            taken = min(wanted, int(left[seat := left.argmax()]))
            left[seat] -= taken
            work[borrower, lender * own + seat] = taken
            wanted -= taken
    return work


def _at_home(loads: Counts, ranks: int) -> Counts:
    work, experts = np.zeros((ranks, len(loads)), np.int64), np.arange(len(loads))
    work[experts * ranks // len(loads), experts] = loads
    return work


def _cells(work: Counts) -> tuple[Counts, Counts]:
    """The ranks and the experts of those that are set, in the order of the experts."""
    ranks, experts = np.divmod(np.flatnonzero(work > 0), work.shape[1])
    order = experts.argsort(kind="stable")
    return ranks[order], experts[order]


def transfers(counts: Counts, work: Counts, rank: int) -> tuple[Counts, Counts]:
    """The pairs that `rank` sends to each rank, and those that it receives from each.

    counts: the pairs that each rank's tokens make; work: the plan. All four are [ranks, experts].
    An expert's pairs stand in line by their rank, and the ranks take theirs from the front.
    """
    (ranks, experts), loads = _cells(work), counts.sum(0)
    ends, fronts = work[ranks, experts].cumsum(), loads.cumsum() - loads
    starts = ends - work[ranks, experts]

    def shared(first: Counts, count: Counts, cells: Any) -> Any:
        last = np.minimum(first + count, ends[cells])
        return np.maximum(last - np.maximum(first, starts[cells]), 0)

    sent, received = np.zeros((2, *work.shape), np.int64)
    sent[ranks, experts] = shared(
        (fronts + counts[:rank].sum(0))[experts], counts[rank, experts], ...
    )
    own = experts[ranks == rank]
    theirs = counts[:, own]
    received[:, own] = shared(fronts[own] + theirs.cumsum(0) - theirs, theirs, ranks == rank)
    return sent, received


# What that plan means for one rank: its loans, and the chunks in which the pairs travel.

CHUNKS = 4
"""The most runs that a rank's own experts are cut into."""
CHUNK_PAIRS = 4096
"""The fewest pairs in one, on average. Below that, an exchange costs its latency."""
LOAN_PAIRS = 1024
"""An H100 computes about so many pairs while an expert's weights cross its node."""


class Dispatch:
    """A chunk is the pairs of a run of each rank's own experts. The last is for the borrowed."""

    def __init__(self, counts: Counts, rank: int, *, level: bool) -> None:
        """counts: [ranks, experts], the pairs that each rank's tokens make.

        Without `level`, experts are borrowed only if that saves more time than it takes.
        """
        self.size, loads = len(counts), counts.sum(0)
        own, even = len(loads) // self.size, int(loads.sum()) // self.size
        work = plan(loads, self.size) if level else _worth_the_loans(loads, self.size)
        sent, self._received = transfers(counts, work, rank)
        ranks, experts = _cells(work)
        self._ranks, self._sent = ranks, sent[ranks, experts]

        runs = min(max(1, even // CHUNK_PAIRS), CHUNKS, own)
        self.runs: list[int] = np.bincount(np.arange(own) * runs // own).tolist()
        """How many of its own experts a rank has in each chunk."""
        homes, seats = np.divmod(experts, own)
        self._chunk = np.where(homes == ranks, seats * runs // own, runs)
        self.chunks: list[int] = np.flatnonzero(np.bincount(self._chunk)).tolist()
        """Those in which any rank has a pair."""
        borrowed, lent = (ranks == rank) & (homes != rank), (homes == rank) & (ranks != rank)
        self.lent: Counts = seats[lent][ranks[lent].argsort(kind="stable")]
        """This rank's experts, in the order of their borrowers."""
        self.loans = RowCounts(self._by_rank(ranks[lent]), self._by_rank(homes[borrowed]))
        at_home = np.split(rank * own + np.arange(own), np.cumsum(self.runs)[:-1])
        self._experts = [*at_home, experts[borrowed]]

    def _by_rank(self, ranks: Counts, counts: Counts | None = None) -> list[int]:
        sums: list[int] = np.bincount(ranks, counts, self.size).astype(np.int64).tolist()
        return sums

    def split(self, chunk: int) -> RowCounts:
        sent = self._by_rank(self._ranks, self._sent * (self._chunk == chunk))
        return RowCounts(sent, self._received[:, self._experts[chunk]].sum(1).tolist())

    def departures(self, device: torch.device) -> Tensor:
        """For each pair in the order of experts, its place in the order of chunks and ranks."""
        return _places(self._chunk * self.size + self._ranks, self._sent, device)

    def arrivals(self, chunk: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each pair that arrives, its place in the order of experts; and where each starts.

        The offsets stay on the host, where packed experts read them.
        """
        received = self._received[:, self._experts[chunk]]
        places = _places(received.nonzero()[1], received[received > 0], device)
        return places, _staged(np.cumsum([0, *received.sum(0)]), device)


def _worth_the_loans(loads: Counts, ranks: int) -> Counts:
    """The plan, if it spares the busiest rank more time than the most loans of a rank take."""
    spared = loads.reshape(ranks, -1).sum(1).max() - loads.sum() // ranks
    if spared > LOAN_PAIRS:
        computing, experts = _cells(work := plan(loads, ranks))
        homes = experts * ranks // len(loads)
        loans = np.bincount(np.stack([computing, homes])[:, computing != homes].flatten())
        if spared > LOAN_PAIRS * loans.max():
            return work
    return _at_home(loads, ranks)


def _places(keys: Counts, counts: Counts, device: torch.device) -> Tensor:
    """Where rows go that come in runs of `counts`, when the runs are sorted by their keys."""
    order, rows = keys.argsort(kind="stable"), int(counts.sum())
    ends = np.empty_like(counts)
    ends[order] = counts[order].cumsum()
    shifts, repeats = _upload(np.stack([ends - counts.cumsum(), counts]), device)
    shifts = torch.repeat_interleave(shifts, repeats, output_size=rows)
    return torch.add(shifts, torch.arange(rows, device=device))


def _staged(values: Counts, device: torch.device) -> Tensor:
    """In memory that the device can copy from without holding the host."""
    staged = torch.empty(values.shape, dtype=torch.int64, pin_memory=device.type == "cuda")
    staged.numpy()[...] = values
    return staged


def _upload(values: Counts, device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True)


def _all_loads(group: RankGroup, loads: Tensor) -> Callable[[], Counts]:
    """Starts to gather them. The call that ends it waits for nothing that is issued in between."""
    every = loads.new_empty(group.size, len(loads))
    work = distributed.all_gather(list(every.unbind()), loads, group.handle, async_op=True)

    def wait() -> Counts:
        with torch.get_device_module(loads.device).stream(_side_stream(loads.device)):
            work.wait()
            return every.cpu().numpy().astype(np.int64, copy=False)

    return wait


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


# The layer.

M = TypeVar("M", bound=nn.Module)


class SpreadMoE(LatentMoE):
    """The ranks of a pass must agree on autocast, and on whether it has gradients."""

    def __init__(self, whole: LatentMoE, group: RankGroup) -> None:
        """For a layer on the meta device."""
        config = whole.gate.config
        super().__init__(0, config, None, 0)
        take_parts(self, whole)
        self.experts = SpreadExperts(whole.experts, group, group.share(config.experts))
        self.group = group

    def forward(self, x: Tensor, replay: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Of the shared experts' three products, one each covers the plan, the first chunk's way
        out and the last one's way back.
        """
        routing = self.gate(x, replay)
        counts = _all_loads(self.group, routing.loads)
        slots, _ = sort_pairs(routing.experts, routing.loads)
        latent, shared = self.routed_expert_down_proj(x), _in_steps(self.shared_experts, x)
        next(shared)
        dispatch = Dispatch(counts(), self.group.rank, level=torch.is_grad_enabled())
        slots = dispatch.departures(x.device)[slots]
        pairs = self.experts(_for_the_wire(spread(latent, slots)), dispatch, shared)
        routed = gather(pairs, slots, routing.weights)
        y = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return y if (beside := next(shared)) is None else y + beside, routing


class SpreadExperts(Experts):
    """Holds this rank's run of the experts, and computes as if it held them all."""

    def __init__(self, experts: Experts, group: RankGroup, own: range) -> None:
        super().__init__(0, 0, 0, experts.caps)
        tensors = {name: t[own.start : own.stop] for name, t in experts.named_buffers()}
        for name, weight in experts.named_parameters():
            tensors[name] = nn.Parameter(weight[own.start : own.stop].clone(), weight.requires_grad)
        take_parts(self, _experts(experts, tensors))
        self.group, self.rounds_inputs = group, experts.rounds_inputs

    def forward(  # type: ignore[override]
        self, x: Tensor, dispatch: Dispatch, meanwhile: Iterator[object]
    ) -> Tensor:
        """x: [pairs, width], in the order of their departure. `meanwhile` takes two steps.

        All chunks set out at once, and each starts back as soon as it is computed.
        """
        group, runs = self.group, self._runs(dispatch.runs)
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters()):
            # Or a rank with no pair in some chunk would stay away from its backward exchange.
            x.requires_grad_()
        splits = [dispatch.split(chunk) for chunk in dispatch.chunks]
        parts = x.split([sum(split.sent) for split in splits])
        arriving = [Exchange(group, *each) for each in zip(parts, splits, strict=True)]
        if len(runs) in dispatch.chunks:
            lent = self._lend(_upload(dispatch.lent, x.device))
            loans = {name: Exchange(group, t, dispatch.loans) for name, t in _state(lent).items()}
        next(meanwhile)

        returning = []
        for chunk, split, arrival in zip(dispatch.chunks, splits, arriving, strict=True):
            rows, guests = arrival.wait(), {}
            if chunk == len(runs):
                # The way back of these exchanges sums an expert's gradients on its home rank.
                guests = {name: loan.wait() for name, loan in loans.items()}
            if len(rows):
                places, offsets = dispatch.arrivals(chunk, x.device)
                rows = torch.empty_like(rows).index_copy_(0, places, rows)
                y = Experts.forward(
                    _experts(lent, guests) if guests else runs[chunk], rows, offsets
                )
                rows = y.to(x.dtype).index_select(0, places)
            returning.append(Exchange(group, rows, split.back, *guests.values()))
        next(meanwhile)
        return torch.cat([back.wait() for back in returning])

    def _runs(self, sizes: list[int]) -> list[Experts]:
        if len(sizes) == 1:
            return [self]
        parts = {name: tensor.split(sizes) for name, tensor in _state(self).items()}
        return [_experts(self, {n: p[i] for n, p in parts.items()}) for i in range(len(sizes))]

    def _lend(self, which: Tensor) -> Experts:
        """Packed experts go as they are. The others go as their home multiplies by them.

        That is with adapters added and after QAT's rounding, which differs if bf16's comes first.
        """
        lent = _experts(self, {name: t.index_select(0, which) for name, t in _state(self).items()})
        for name, stack in list(lent.named_children()):
            if isinstance(stack, StackedLinear):
                weight = _for_the_wire(stack.matrices())
                lent.add_module(name, _holding(StackedLinear(0, 0, 0), {"weight": weight}))
        return lent


def _in_steps(mlp: MLP | None, x: Tensor) -> Iterator[Tensor | None]:
    """A product for each of three calls of `next`. Later ones give the result."""
    y = None
    if mlp is not None:
        yield (gate := mlp.gate_proj(x))
        yield (hidden := glu(gate, mlp.up_proj(x), mlp.caps))
        y = mlp.down_proj(hidden)
    yield from itertools.repeat(y)


def _for_the_wire(x: Tensor) -> Tensor:
    """In the type that the products will round it to."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _experts(like: Experts, tensors: Mapping[str, Tensor]) -> Experts:
    """Other experts of the same kind. Not a copy of `like`, which FSDP2 may have hooked into."""
    experts = Experts(0, 0, 0, like.caps)
    experts.rounds_inputs = like.rounds_inputs
    for name, stack in like.named_children():
        experts.add_module(name, _holding(stack, tensors, f"{name}."))
    return experts


def _state(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _holding(module: M, tensors: Mapping[str, Tensor], prefix: str = "") -> M:
    """The same stack for other experts, be it plain, packed, or with adapters."""
    twin = copy.copy(module)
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
