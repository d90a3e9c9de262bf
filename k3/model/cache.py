"""KV caches: keys, values or latents for each token, and recurrent states for each sequence."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.kernels.carry import Carry
from k3.kernels.paged_attention import Visible
from k3.kernels.transfer import upload

Ints = NDArray[np.int64]
Replay = Callable[["Window", Tensor], None]
"""Runs a layer's recurrence again, in a window, over the given tokens of a tentative one."""
Block = tuple["Tensor | Pages", ...]
"""Some consecutive tokens' part of the histories."""


def runs(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, laid end to end."""
    if len(counts) == 1:  # One stream, for which the rest would take longer than a small layer.
        return np.arange(first := firsts.item(), first + counts.item())
    ends = counts.cumsum()
    places: Ints = np.arange(counts.sum()) + (firsts - ends + counts).repeat(counts)
    return places


def bounds_of(counts: Ints) -> Ints:
    """Where each run starts, and where the last ends."""
    return np.array([0, *accumulate(counts.tolist())])


class Cache:
    """A row for each sequence. Modules keep their own entries, which appear on first use.

    A row's tokens lie together in one arena, so a long row costs the short ones nothing.
    The bookkeeping is in NumPy, whose small operations are quicker than PyTorch's.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.device = device
        self.lengths = torch.zeros(rows, dtype=torch.int64)
        self.states: dict[Hashable, Tensor] = {}
        """Each [rows, ...], in fp32."""
        self.histories: dict[Hashable, Tensor] = {}
        """Each [capacity, ...]."""
        self.capacity = 0
        self.starts, self._rooms = np.zeros((2, rows), np.int64)
        self._top = 0
        self._tentative: Window | None = None

    def extend(
        self, cu_seqlens: Tensor, rows: Tensor | None = None, *, tentative: bool = False
    ) -> "Window":
        """Makes room for a packed batch whose sequences continue `rows` (by default, all).

        Tentative tokens leave no trace until `commit` says how many of them stay.
        """
        rows = torch.arange(len(self.lengths)) if rows is None else rows
        index, bounds = rows.numpy(), cu_seqlens.numpy()
        counts = bounds[1:] - bounds[:-1]
        past = self.advance(index, counts)
        if tentative:
            self.lengths.numpy()[index] = past
        starts, slots = torch.from_numpy(self.starts[index]), self.slots(index, past, counts)
        window = Window(self, cu_seqlens, rows, torch.from_numpy(past), starts, slots, tentative)
        self._tentative = window if tentative else None
        return window

    def ahead(self, rows: Ints, steps: int) -> Iterator["Window"]:
        """Windows of one further token for each row, in turn, which leave the rows as they are.

        Only for a model without recurrent states, such as a draft.
        """
        counts, index, bounds = (
            np.full_like(rows, steps),
            torch.from_numpy(rows),
            torch.arange(len(rows) + 1),
        )
        self.lengths.numpy()[rows] = first = self.advance(rows, counts)
        starts, slots = torch.from_numpy(self.starts[rows]), self._slots(rows, first, counts)
        for step in range(steps):
            past, own = torch.from_numpy(first + step), self._on_device(slots[step::steps].copy())
            yield Window(self, bounds, index, past, starts, own, False)

    def advance(self, rows: Ints, counts: Ints) -> Ints:
        """Lengthens the rows by tokens that are yet to be written. Returns their old lengths."""
        lengths = self.lengths.numpy()
        past: Ints = lengths[rows]
        needed = past + counts
        if np.count_nonzero(short := needed > self._rooms[rows]):
            self._make_room(rows[short], needed[short])
        lengths[rows] = needed
        return past

    def commit(self, counts: Tensor) -> None:
        """Keeps the first `counts[i]` tentative tokens of each sequence.

        A KDA state cannot be rolled back, so it was left alone and the kept tokens are replayed.
        """
        tentative = self._tentative
        if tentative is None:
            raise RuntimeError("there are no tentative tokens to commit")
        self.lengths.numpy()[tentative.rows.numpy()] += (own := counts.numpy())
        self._tentative = None
        if not tentative.replays:
            return
        kept = self._on_device(runs(tentative.cu_seqlens.numpy()[:-1], own))
        places = (
            tentative.rows,
            tentative.past,
            tentative.starts,
            tentative.slots.index_select(0, kept),
        )
        window = Window(self, torch.from_numpy(bounds_of(own)), *places, False)
        for replay in tentative.replays:
            replay(window, kept)

    def history(self, key: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`shape` is a token's."""
        if key not in self.histories:
            size = (self.capacity, *shape)
            self.histories[key] = torch.zeros(size, dtype=dtype, device=self.device)
        return self.histories[key]

    def slots(self, rows: Ints, firsts: Ints, counts: Ints) -> Tensor:
        """Where the histories hold `counts[i]` tokens of each row, from position `firsts[i]`."""
        return self._on_device(self._slots(rows, firsts, counts))

    def _slots(self, rows: Ints, firsts: Ints, counts: Ints) -> Ints:
        return runs(self.starts[rows] + firsts, counts)

    def _make_room(self, rows: Ints, needed: Ints) -> None:
        self.reserve(rows, needed + needed // 4 + 32)

    def reserve(self, rows: Ints, rooms: Ints) -> None:
        """Moves `rows` to the top, with room for so many tokens. A full arena is repacked."""
        self._rooms[rows] = rooms
        if self._top + rooms.sum() > self.capacity:
            rows, rooms, self._top = np.arange(len(self._rooms)), self._rooms, 0
            if not 5 * rooms.sum() <= 4 * self.capacity <= 32 * rooms.sum():
                self.capacity = 2 * int(rooms.sum())
        held = self.lengths.numpy()[rows]
        before = self._on_device(runs(self.starts[rows], held))
        self.starts[rows] = self._top + rooms.cumsum() - rooms
        self._top += int(rooms.sum())
        after = self._on_device(runs(self.starts[rows], held))
        for key, old in self.histories.items():
            new = old if len(old) == self.capacity else old.new_zeros(self.capacity, *old.shape[1:])
            self.histories[key] = new.index_copy_(0, after, old.index_select(0, before))

    def release(self, rows: Ints) -> None:
        """Frees the rows' tokens. `clear` or `restore` must come before a state is used again."""
        self.lengths.numpy()[rows] = self._rooms[rows] = 0

    def clear(self, rows: Ints) -> None:
        index = self._on_device(rows)
        for state in self.states.values():
            state.index_fill_(0, index, 0)

    def grow(self, rows: int) -> None:
        more = rows - len(self.lengths)
        self.lengths = torch.cat([self.lengths, self.lengths.new_zeros(more)])
        self.starts, self._rooms = np.pad([self.starts, self._rooms], [(0, 0), (0, more)])
        for key, state in self.states.items():
            self.states[key] = torch.cat([state, state.new_zeros(more, *state.shape[1:])])

    def save(self, rows: Ints, firsts: Ints, sizes: Sequence[int]) -> tuple[Tensor, list[Block]]:
        """All states, as [rows, size]; and the tokens from `firsts[i]` on, in blocks of `sizes`."""
        index = self._on_device(rows)
        slots = self._slots(rows, firsts, self.lengths.numpy()[rows] - firsts)
        states = [state.index_select(0, index).flatten(1) for state in self.states.values()]
        return torch.cat(states, 1), self._blocks(slots, sizes)

    def restore(self, rows: Ints, lengths: Ints, states: Tensor, blocks: Sequence[Block]) -> None:
        """Undoes `save`, into empty rows that have the room."""
        self.lengths.numpy()[rows] = lengths
        index = self._on_device(rows)
        parts = states.split([state[0].numel() for state in self.states.values()], 1)
        for state, part in zip(self.states.values(), parts, strict=True):
            state.flatten(1).index_copy_(0, index, part)
        self._fill(rows, lengths, blocks)

    def _blocks(self, slots: Ints, sizes: Sequence[int]) -> list[Block]:
        index = self._on_device(slots)
        parts = (h.index_select(0, index).split(list(sizes)) for h in self.histories.values())
        # Copies, since a view would keep its whole batch alive.
        return [tuple(map(torch.clone, block)) for block in zip(*parts, strict=True)]

    def _fill(self, rows: Ints, lengths: Ints, blocks: Sequence[Block]) -> None:
        slots = self._on_device(runs(self.starts[rows], lengths))
        for history, parts in zip(self.histories.values(), zip(*blocks, strict=True), strict=True):
            tensors = [part.to(self.device) for part in parts if isinstance(part, Tensor)]
            history.index_copy_(0, slots, torch.cat(tensors))

    def fork(self, rows: Tensor) -> "Cache":
        """A new cache with a copy of each of `rows`; −1 gives an empty row."""
        child = Cache(len(rows), self.device)
        empty, source = rows.numpy() < 0, rows.numpy().clip(min=0)
        held = np.where(empty, 0, self.lengths.numpy()[source])
        child.lengths = torch.from_numpy(held)
        child.starts, child._rooms = held.cumsum() - held, held.copy()
        child.capacity = child._top = int(held.sum())
        index, slots = self._on_device(source), self._on_device(runs(self.starts[source], held))
        child.states = {key: state.index_select(0, index) for key, state in self.states.items()}
        child.histories = {key: h.index_select(0, slots) for key, h in self.histories.items()}
        child.clear(empty.nonzero()[0])
        return child

    def _on_device(self, index: Ints) -> Tensor:
        return upload(torch.from_numpy(index), self.device)


@dataclass(frozen=True, eq=False)
class Pages:
    """Keeps tokens alive in a paged cache, for any number of rows to read."""

    cache: "PagedCache"
    slots: Ints

    @property
    def nbytes(self) -> int:
        return len(self.slots) * self.cache.token_bytes

    def to(self, device: torch.device) -> "Tensor | Pages":
        """Only another device gets a copy, as bytes: [tokens, token_bytes]."""
        return self if device == self.cache.device else self.read().to(device)

    def read(self) -> Tensor:
        index = torch.from_numpy(self.slots).to(self.cache.device)
        return torch.cat([_as_bytes(h)[index] for h in self.cache.histories.values()], 1)


def _as_bytes(history: Tensor) -> Tensor:
    return history.view(len(history), -1).view(torch.uint8)


class PagedCache(Cache):
    """Each token has a slot anywhere in the arena, so rows and the prefix cache share a prefix.

    A slot is never rewritten once it is shared. Nothing counts its users: when the free slots run
    out, those that no row and no `Pages` names are collected.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__(rows, device)
        self.table = np.zeros((rows, 0), np.int64)
        """By row and position, a token's slot."""
        self._free = np.zeros(0, np.int64)
        self._pages: WeakSet[Pages] = WeakSet()

    @property
    def token_bytes(self) -> int:
        return sum(history.nbytes for history in self.histories.values()) // max(1, self.capacity)

    def reserve(self, rows: Ints, rooms: Ints) -> None:
        """Slots are taken as tokens come."""

    def grow(self, rows: int) -> None:
        self.table = np.pad(self.table, [(0, rows - len(self.table)), (0, 0)])
        super().grow(rows)

    def _slots(self, rows: Ints, firsts: Ints, counts: Ints) -> Ints:
        return self.table[rows.repeat(counts), runs(firsts, counts)]

    def _make_room(self, rows: Ints, needed: Ints) -> None:
        self._seat(rows, needed, self._take(int((needed - self._rooms[rows]).sum())))

    def _seat(self, rows: Ints, ends: Ints, slots: Ints) -> None:
        if (longest := int(ends.max())) > self.table.shape[1]:
            self.table = np.pad(self.table, [(0, 0), (0, 2 * longest - self.table.shape[1])])
        counts = ends - self._rooms[rows]
        self.table[rows.repeat(counts), runs(self._rooms[rows], counts)] = slots
        self._rooms[rows] = ends

    def _take(self, count: int) -> Ints:
        if count > len(self._free):
            self._collect(count)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _collect(self, count: int) -> None:
        rows = np.arange(len(self._rooms))
        held = [self._slots(rows, np.zeros_like(rows), self._rooms)]
        used = np.unique(np.concatenate(held + [pages.slots for pages in self._pages]))
        if 8 * (len(used) + count) > 7 * self.capacity:
            self.capacity = 3 * (len(used) + count) // 2 + 64
            for key, old in self.histories.items():
                self.histories[key] = old.new_empty(self.capacity, *old.shape[1:])
                self.histories[key][: len(old)] = old
        self._free = np.setdiff1d(np.arange(self.capacity), used, assume_unique=True)

    def _hold(self, slots: Ints) -> Pages:
        self._pages.add(pages := Pages(self, slots))
        return pages

    def _blocks(self, slots: Ints, sizes: Sequence[int]) -> list[Block]:
        return [(self._hold(part),) for part in np.split(slots, np.cumsum(sizes)[:-1])]

    def _fill(self, rows: Ints, lengths: Ints, blocks: Sequence[Block]) -> None:
        distinct = {id(part): part for (part,) in blocks}
        pages = {key: self._resident(part) for key, part in distinct.items()}
        self._seat(rows, lengths, np.concatenate([pages[id(part)].slots for (part,) in blocks]))

    def _resident(self, part: Tensor | Pages) -> Pages:
        if isinstance(part, Pages):
            return part
        pages = self._hold(self._take(len(part)))
        targets = [_as_bytes(history) for history in self.histories.values()]
        columns = part.to(self.device).split([target.shape[1] for target in targets], 1)
        for target, values in zip(targets, columns, strict=True):
            target[self._on_device(pages.slots)] = values
        return pages


@dataclass
class Window:
    """One forward pass's view of a cache: sequence `i` continues `rows[i]` after `past[i]`."""

    cache: Cache
    cu_seqlens: Tensor
    rows: Tensor
    past: Tensor
    starts: Tensor
    """Where each sequence begins in a history, unless the cache is paged."""
    slots: Tensor
    """Where each new token goes in a history. It is on the device; in a CUDA graph, so are the
    three above."""
    tentative: bool
    replays: list[Replay] = field(default_factory=list)
    _visible: dict[tuple[int | None, int | None], Visible] = field(default_factory=dict)

    @cached_property
    def sequences(self) -> Tensor:
        """[tokens]: the sequence that each belongs to."""
        return torch.from_numpy(np.arange(len(self.rows)).repeat(np.diff(self.cu_seqlens.numpy())))

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each one's place in its row."""
        return torch.from_numpy(runs(self.past.numpy(), self.cu_seqlens.diff().numpy()))

    def visible(self, sliding: int | None = None, chunk: int | None = None) -> Visible:
        """What each token sees of a paged cache: all, the last `sliding`, or its own `chunk`."""
        if (sliding, chunk) not in self._visible:
            assert isinstance(self.cache, PagedCache)
            ends = self.positions + 1
            firsts = self.positions // chunk * chunk if chunk else torch.zeros_like(ends)
            firsts = firsts.maximum(ends - sliding) if sliding else firsts
            table = torch.from_numpy(self.cache.table[self.rows.numpy(), : int(ends.max())])
            self._visible[sliding, chunk] = Visible(
                table.contiguous(), self.sequences, firsts, ends, self.cache.device
            )
        return self._visible[sliding, chunk]

    def carry(self, key: Hashable, *shape: int) -> Carry:
        """A state of fixed size, which starts as zeros."""
        states = self.cache.states
        if key not in states:
            rows, device = len(self.cache.lengths), self.cache.device
            states[key] = torch.zeros(rows, *shape, dtype=torch.float32, device=device)
        return Carry(states[key], self.rows, update=not self.tentative)

    def append(self, key: Hashable, values: Tensor, slots: Tensor | None = None) -> Tensor:
        """Writes values: [tokens, ...] to a history, or some to `slots`. Returns all of it."""
        history = self.cache.history(key, values.shape[1:], values.dtype)
        return history.index_copy_(0, self.slots if slots is None else slots, values)
