"""What a model remembers of earlier tokens: MLA latents, KDA states and convolution windows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.kernels.carry import Carry

Ints = NDArray[np.int64]
Replay = Callable[["Window", Tensor], None]
"""Runs a layer's recurrence again, in a window, over the given tokens of a tentative one."""


def runs(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, laid end to end."""
    ends = counts.cumsum()
    places: Ints = np.arange(counts.sum()) + (firsts - ends + counts).repeat(counts)
    return places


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
        index, bounds, lengths = rows.numpy(), cu_seqlens.numpy(), self.lengths.numpy()
        past, counts = lengths[index], bounds[1:] - bounds[:-1]
        needed = past + counts
        if (short := needed > self._rooms[index]).any():
            self.reserve(index[short], needed[short] + needed[short] // 4 + 32)
        if not tentative:
            lengths[index] = needed
        starts, slots = torch.from_numpy(self.starts[index]), self.slots(index, past, counts)
        window = Window(self, cu_seqlens, rows, torch.from_numpy(past), starts, slots, tentative)
        self._tentative = window if tentative else None
        return window

    def commit(self, counts: Tensor) -> None:
        """Keeps the first `counts[i]` tentative tokens of each sequence.

        A KDA state cannot be rolled back, so it was left alone and the kept tokens are replayed.
        """
        tentative = self._tentative
        if tentative is None:
            raise RuntimeError("there are no tentative tokens to commit")
        window = self.extend(
            torch.from_numpy(np.append(0, counts.numpy().cumsum())), tentative.rows
        )
        kept = self._on_device(runs(tentative.cu_seqlens.numpy()[:-1], counts.numpy()))
        for replay in tentative.replays:
            replay(window, kept)

    def slots(self, rows: Ints, firsts: Ints, counts: Ints) -> Tensor:
        """Where the histories hold `counts[i]` tokens of each row, from position `firsts[i]`."""
        return self._on_device(runs(self.starts[rows] + firsts, counts))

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

    def save(self, rows: Ints, firsts: Ints) -> tuple[Tensor, list[Tensor]]:
        """Copies of all states, as [rows, size], and of each history from position `firsts[i]`."""
        index = self._on_device(rows)
        slots = self.slots(rows, firsts, self.lengths.numpy()[rows] - firsts)
        states = [state.index_select(0, index).flatten(1) for state in self.states.values()]
        return torch.cat(states, 1), [h.index_select(0, slots) for h in self.histories.values()]

    def restore(
        self, rows: Ints, lengths: Ints, states: Tensor, histories: Sequence[Tensor]
    ) -> None:
        """Undoes `save`, into rows that have the room."""
        self.lengths.numpy()[rows] = lengths
        index, slots = self._on_device(rows), self._on_device(runs(self.starts[rows], lengths))
        parts = states.split([state[0].numel() for state in self.states.values()], 1)
        for state, part in zip(self.states.values(), parts, strict=True):
            state.flatten(1).index_copy_(0, index, part)
        for history, values in zip(self.histories.values(), histories, strict=True):
            history.index_copy_(0, slots, values)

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
        return torch.from_numpy(index).to(self.device)


@dataclass
class Window:
    """One forward pass's view of a cache: sequence `i` continues `rows[i]` after `past[i]`."""

    cache: Cache
    cu_seqlens: Tensor
    rows: Tensor
    past: Tensor
    starts: Tensor
    """Where each sequence begins in a history."""
    slots: Tensor
    """Where each new token goes in a history. This alone is on the cache's device."""
    tentative: bool
    replays: list[Replay] = field(default_factory=list)

    def carry(self, key: Hashable, *shape: int) -> Carry:
        """A state of fixed size, which starts as zeros."""
        states = self.cache.states
        if key not in states:
            rows, device = len(self.cache.lengths), self.cache.device
            states[key] = torch.zeros(rows, *shape, dtype=torch.float32, device=device)
        return Carry(states[key], self.rows, update=not self.tentative)

    def append(self, key: Hashable, values: Tensor) -> Tensor:
        """Writes values: [tokens, ...] to a history, and returns all of it."""
        histories = self.cache.histories
        if key not in histories:
            histories[key] = values.new_zeros(self.cache.capacity, *values.shape[1:])
        return histories[key].index_copy_(0, self.slots, values)
