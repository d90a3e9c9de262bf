"""The tokens of every row so far, in arrays, so that a step costs no Python for each row."""

import numpy as np
from numpy.typing import NDArray

from k3.infer.sampler import Draws
from k3.model.cache import Ints


class Written:
    def __init__(self, rows: int, always_stop: int) -> None:
        """`always_stop` ends any row, beside the row's own stop."""
        self.always_stop = always_stop
        self.limits, self.stops, self.lengths, self.passes = np.zeros((4, rows), np.int64)
        self.open = np.zeros(rows, bool)
        self.tokens = np.zeros((rows, 0), np.int64)
        self.log_probs, self.entropies = np.zeros((2, rows, 0), np.float32)
        self.alternatives: dict[int, list[dict[int, float]]] = {}

    def start(self, row: int, limit: int, stop: int) -> None:
        self.limits[row], self.stops[row], self.open[row] = limit, stop, True
        self.lengths[row] = self.passes[row] = 0
        self.alternatives[row] = []

    def last(self, rows: Ints) -> Ints:
        return self.tokens[rows, self.lengths[rows] - 1]

    def stopped(self, row: int) -> bool:
        return int(self.tokens[row, self.lengths[row] - 1]) in (self.stops[row], self.always_stop)

    def goes_on(self, rows: Ints, guesses: Ints, ahead: int) -> NDArray[np.bool_]:
        """Whether each guess is no stop, and its row has room for over `ahead` more tokens."""
        has_room = self.lengths[rows] + ahead < self.limits[rows]
        return np.asarray((guesses != self.stops[rows]) & has_room)

    def extend(self, rows: Ints, draws: Draws, valid: Ints | int = 1) -> Ints:
        """Each row has as many draws. Returns how many it keeps, up to a stop or its limit."""
        tokens = draws.tokens.reshape(len(rows), -1)
        column, width = rows[:, None], tokens.shape[1]
        places = self.lengths[column] + np.arange(width)
        if places.max() >= self.tokens.shape[1]:
            more = [(0, 0), (0, self.tokens.shape[1] + width + 64)]
            self.tokens = np.pad(self.tokens, more)
            self.log_probs, self.entropies = (
                np.pad(self.log_probs, more),
                np.pad(self.entropies, more),
            )
        self.tokens[column, places] = tokens
        self.log_probs[column, places] = draws.log_probs.reshape(tokens.shape)
        self.entropies[column, places] = draws.entropies.reshape(tokens.shape)
        stops = (tokens == self.stops[column]) | (tokens == self.always_stop)
        until_end = ((stops | (places + 1 >= self.limits[column])).cumsum(1) == 0).sum(1) + 1
        kept: Ints = np.minimum(until_end, valid)
        for draw, likeliest in draws.alternatives.items():
            if draw % width < kept[draw // width]:
                self.alternatives[int(rows[draw // width])].append(likeliest)
        self.lengths[rows] += kept
        self.passes[rows] += 1
        self.open[rows] = kept < until_end
        return kept
