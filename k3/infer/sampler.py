"""From logits to tokens, with each row's own settings, and the tokens of every row so far."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.infer.engine import Sampling
from k3.kernels.dispatch import use_native
from k3.kernels.sample import sample, sample_arrays
from k3.kernels.transfer import download, upload
from k3.model.cache import Ints

if TYPE_CHECKING:
    from k3.infer.steering import Steerer

COLDEST = 1e-5
"""A lower temperature is greedy."""


class Draws(NamedTuple):
    tokens: Ints
    log_probs: NDArray[np.float32]
    entropies: NDArray[np.float32]
    alternatives: dict[int, dict[int, float]]
    """For the draws that asked."""


class Sampler:
    def __init__(self, rows: int) -> None:
        self.temperatures, self.top_p = np.zeros((2, rows), np.float32)
        self.seeds, self.top_k, self.alternatives = np.zeros((3, rows), np.int64)
        self.ranks = np.zeros(rows, bool)
        """Whether a row needs its logits sorted."""
        self.steerers: dict[int, Steerer] = {}

    def assign(self, row: int, sampling: Sampling, seed: int) -> None:
        self.temperatures[row] = sampling.temperature if sampling.temperature >= COLDEST else 0
        self.seeds[row] = seed % 2**63
        self.top_p[row], self.top_k[row] = sampling.top_p, sampling.top_k
        self.alternatives[row] = sampling.alternatives
        self.ranks[row] = sampling.top_p < 1 or sampling.top_k or sampling.alternatives
        if sampling.steerer:
            self.steerers[row] = sampling.steerer

    def draw(self, logits: Tensor, rows: Ints, positions: Ints) -> Draws:
        """logits: [draws, vocabulary], for the token at `positions[i]` of row `rows[i]`."""
        if not self.steerers:
            return self._draw(logits, rows, positions)
        latest: dict[int, int] = {}
        for draw, row in enumerate(rows.tolist()):
            if steerer := self.steerers.get(row):
                # A guess stands only if it is the draw before, so that draw is what to go on from.
                if row in latest:
                    own = slice(latest[row], latest[row] + 1)
                    steerer.add(int(self._draw(logits[own], rows[own], positions[own]).tokens[0]))
                steerer.adjust(logits[draw], int(positions[draw]), float(self.temperatures[row]))
                latest[row] = draw
        draws = self._draw(logits, rows, positions)
        for row, draw in latest.items():
            self.steerers[row].add(int(draws.tokens[draw]))
        return draws

    def _draw(self, logits: Tensor, rows: Ints, positions: Ints) -> Draws:
        """On a GPU, the host waits once."""
        settings = (self.temperatures[rows], self.seeds[rows], positions)
        if not len(ranked := self.ranks[rows].nonzero()[0]) and use_native(logits):
            return Draws(*sample_arrays(logits, *settings), {})
        floors = torch.from_numpy(np.full(len(rows), -np.inf, np.float32))
        likeliest: Sequence[Tensor] = ()
        if len(ranked):
            index = upload(torch.from_numpy(ranked), logits.device)
            lowest, *likeliest = self._rank(logits.index_select(0, index), rows[ranked])
            floors = upload(floors, logits.device).index_copy_(0, index, lowest)
        temperatures, seeds, places = map(torch.from_numpy, settings)
        drawn = sample(logits, temperatures, floors, seeds, places)
        tokens, log_probs, entropies, *tops = download(*drawn, *likeliest)
        alternatives = {
            int(draw): dict(zip(ids[:count].tolist(), values[:count].tolist(), strict=True))
            for draw, ids, values in zip(ranked, *tops, strict=True)
            if (count := self.alternatives[rows[draw]])
        }
        return Draws(tokens, log_probs, entropies, alternatives)

    def _rank(self, logits: Tensor, rows: Ints) -> tuple[Tensor, Tensor, Tensor]:
        """The lowest logit within `top_k`, and then within `top_p` of those; and the likeliest
        tokens, with their log-probabilities."""
        temperatures, top_p, top_k = (
            upload(torch.from_numpy(x[rows, None]), logits.device)
            for x in (self.temperatures, self.top_p, self.top_k)
        )
        logits, order = logits.sort(descending=True)
        log_probs = (logits / temperatures.masked_fill(temperatures == 0, 1)).log_softmax(1)
        kept = (torch.arange(logits.shape[1], device=logits.device) < top_k) | (top_k == 0)
        mass = (log_probs.exp() * kept).cumsum(1)
        before = (mass < top_p * mass[:, -1:]) | (top_p >= 1)
        last = torch.minimum(before.sum(1, keepdim=True), kept.sum(1, keepdim=True) - 1)
        most = int(self.alternatives[rows].max())
        return logits.gather(1, last)[:, 0], order[:, :most], log_probs[:, :most]


# The tokens of every row so far, in arrays, so that a step costs no Python for each row.


class Written:
    def __init__(self, rows: int, always_stop: int) -> None:
        """`always_stop` ends any row, beside the row's own stops."""
        self.always_stop = always_stop
        self.limits, self.lengths, self.passes = np.zeros((3, rows), np.int64)
        self.stops = np.full((rows, 1), always_stop)
        self.open = np.zeros(rows, bool)
        self.tokens = np.zeros((rows, 0), np.int64)
        self.log_probs, self.entropies = np.zeros((2, rows, 0), np.float32)
        self.alternatives: dict[int, list[dict[int, float]]] = {}

    def start(self, row: int, limit: int, stops: Sequence[int]) -> None:
        if (more := len(stops) + 1 - self.stops.shape[1]) > 0:
            self.stops = np.pad(self.stops, [(0, 0), (0, more)], constant_values=self.always_stop)
        self.stops[row] = self.always_stop
        self.stops[row, : len(stops)] = stops
        self.limits[row], self.open[row] = limit, True
        self.lengths[row] = self.passes[row] = 0
        self.alternatives[row] = []

    def last(self, rows: Ints) -> Ints:
        return self.tokens[rows, self.lengths[rows] - 1]

    def stopped(self, row: int) -> bool:
        return int(self.tokens[row, self.lengths[row] - 1]) in self.stops[row]

    def endings(self, rows: Ints) -> list[tuple[list[int], int]]:
        """Each row's stops, and the tokens that it still has room for."""
        room = self.limits[rows] - self.lengths[rows]
        return list(zip(self.stops[rows].tolist(), room.tolist(), strict=True))

    def extend(self, rows: Ints, draws: Draws, valid: Ints | int = 1) -> Ints:
        """Each row has as many draws. Returns how many it keeps, up to a stop or its limit."""
        tokens, lengths = draws.tokens.reshape(len(rows), -1), self.lengths[rows]
        width = tokens.shape[1]
        if max(lengths.tolist()) + width > self.tokens.shape[1]:
            more = [(0, 0), (0, self.tokens.shape[1] + width + 64)]
            self.tokens = np.pad(self.tokens, more)
            self.log_probs, self.entropies = (
                np.pad(self.log_probs, more),
                np.pad(self.entropies, more),
            )
        places = (rows * self.tokens.shape[1] + lengths)[:, None] + np.arange(width)
        self.tokens.put(places, tokens)
        self.log_probs.put(places, draws.log_probs)
        self.entropies.put(places, draws.entropies)
        stops = (tokens[..., None] == self.stops[rows][:, None]).any(2)
        until_stop = np.where(stops.any(1), stops.argmax(1), width) + 1
        until_end = np.minimum(until_stop, self.limits[rows] - lengths)
        kept: Ints = np.minimum(until_end, valid)
        for draw, likeliest in draws.alternatives.items():
            if draw % width < kept[draw // width]:
                self.alternatives[int(rows[draw // width])].append(likeliest)
        self.lengths[rows] = lengths + kept
        self.passes[rows] += 1
        self.open[rows] = kept < until_end
        return kept
