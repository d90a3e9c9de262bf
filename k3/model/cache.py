"""What a model remembers of earlier tokens: MLA latents, KDA states and convolution windows."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from k3.kernels.carry import Carry

Replay = Callable[["Window", Tensor], None]
"""Runs a layer's recurrence again, in a window, over the given tokens of a tentative one."""


class Cache:
    """A row for each sequence. Modules keep their own entries, which appear on first use."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.device = device
        self.lengths = torch.zeros(rows, dtype=torch.int64)
        self.states: dict[Hashable, Tensor] = {}
        """Each [rows, ...]."""
        self.histories: dict[Hashable, Tensor] = {}
        """Each [rows, capacity, ...]."""
        self._tentative: Window | None = None

    def extend(
        self, cu_seqlens: Tensor, rows: Tensor | None = None, *, tentative: bool = False
    ) -> "Window":
        """Makes room for a packed batch whose sequences continue `rows` (by default, all).

        Tentative tokens leave no trace until `commit` says how many of them stay.
        """
        rows = torch.arange(len(self.lengths)) if rows is None else rows
        window = Window(self, cu_seqlens, rows, self.lengths[rows], tentative)
        self._tentative = window if tentative else None
        if not tentative:
            self.lengths[rows] += cu_seqlens.diff()
        return window

    def commit(self, counts: Tensor) -> None:
        """Keeps the first `counts[i]` tentative tokens of each sequence.

        A KDA state cannot be rolled back, so it was left alone and the kept tokens are replayed.
        """
        tentative = self._tentative
        if tentative is None:
            raise RuntimeError("there are no tentative tokens to commit")
        cu_seqlens = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        window = self.extend(cu_seqlens, tentative.rows)
        starts = (tentative.cu_seqlens - cu_seqlens)[:-1].repeat_interleave(counts)
        kept = (starts + torch.arange(len(starts))).to(self.device)
        for replay in tentative.replays:
            replay(window, kept)

    def fork(self, rows: Tensor) -> "Cache":
        """A new cache with a copy of each of `rows`; −1 gives an empty row."""
        child = Cache(len(rows), self.device)
        empty, source = (rows < 0).nonzero()[:, 0], rows.clamp(min=0)
        if len(empty) == len(rows):
            return child
        child.lengths = self.lengths[source].index_fill_(0, empty, 0)
        longest = int(child.lengths.max())
        empty, source = empty.to(self.device), source.to(self.device)
        for key, state in self.states.items():
            child.states[key] = state.index_select(0, source).index_fill_(0, empty, 0)
        for key, history in self.histories.items():
            child.histories[key] = history[:, :longest].index_select(0, source)
        return child


@dataclass
class Window:
    """One forward pass's view of a cache: sequence `i` continues `rows[i]` after `past[i]`."""

    cache: Cache
    cu_seqlens: Tensor
    rows: Tensor
    past: Tensor
    tentative: bool
    replays: list[Replay] = field(default_factory=list)

    def __post_init__(self) -> None:
        # In NumPy, whose small operations are quicker: this runs for every decoded token.
        starts = self.cu_seqlens.numpy()
        lengths = np.diff(starts)
        positions = np.arange(starts[-1]) + (self.past.numpy() - starts[:-1]).repeat(lengths)
        self._needed = int(positions.max(initial=0)) + 1
        slots = (self.rows.numpy().repeat(lengths), positions)
        self.slots = tuple(torch.from_numpy(x).to(self.cache.device) for x in slots)

    def carry(self, key: Hashable, *shape: int) -> Carry:
        """A state of fixed size, which starts as zeros."""
        states = self.cache.states
        if key not in states:
            rows, device = len(self.cache.lengths), self.cache.device
            states[key] = torch.zeros(rows, *shape, dtype=torch.float32, device=device)
        return Carry(states[key], self.rows, update=not self.tentative)

    def append(self, key: Hashable, values: Tensor) -> Tensor:
        """Writes values: [tokens, ...] to a history, and returns all of it."""
        history = self.cache.histories.get(key)
        if history is None or history.shape[1] < self._needed:
            capacity = self._needed + max(32, self._needed // 4)
            grown = values.new_zeros(len(self.cache.lengths), capacity, *values.shape[1:])
            if history is not None:
                grown[:, : history.shape[1]] = history
            history = self.cache.histories[key] = grown
        self.starts = self.rows * history.shape[1]
        history[self.slots] = values
        return history
