"""How far the draft is worth running, judged by how its recent guesses fared.

Costs are counted in plain passes of the target, never by a clock, so a run repeats exactly.
"""

import numpy as np
from numpy.typing import NDArray

from k3.model.cache import Ints

CHECK = 1.4
"""The cost of a pass over several guesses, with its replay."""
GUESS_LAYERS = 1.3
"""A guess costs as much as so many layers: the draft's own, and the head."""
EDGES = np.log([0.2, 0.5, 0.8, 0.95, 0.99])
"""Guesses are graded by the log-probability that the draft gave them."""
MEMORY = 0.99
DEBT, REST = 4.0, 32
"""A draft that has lately lost `DEBT` passes rests for `REST`."""


class Pace:
    def __init__(self, layers: int) -> None:
        self.guess = GUESS_LAYERS / layers
        self.floor = min(0.7, 1.7 * self.guess)
        """The least chance that a line of guesses stands, for which one more is worth its cost."""
        self._right, self._tried = np.zeros((2, len(EDGES) + 1))
        self._balance, self._rest = 0.0, 0

    def rests(self) -> bool:
        """Asked once a pass."""
        self._rest -= 1
        return self._rest >= 0

    def chances(self, log_probs: NDArray[np.float32]) -> NDArray[np.float64]:
        """That the target draws each of these guesses, if it drew those before them."""
        grades = EDGES.searchsorted(log_probs)
        chances: NDArray[np.float64] = (self._right[grades] + 1) / (self._tried[grades] + 1)
        return chances

    def learn(self, log_probs: NDArray[np.float32], accepted: Ints) -> None:
        """log_probs: [rows, guesses]. What follows a row's first wrong guess was never tried."""
        grades, places = EDGES.searchsorted(log_probs), np.arange(log_probs.shape[1])
        for counts, reach in ((self._right, accepted), (self._tried, accepted + 1)):
            counts *= MEMORY
            np.add.at(counts, grades[places < reach[:, None]], 1)
        gain = float(accepted.mean()) + 1 - CHECK - self.guess * len(places)
        self._balance = 0.9 * self._balance + gain
        if self._balance < -DEBT:
            self._balance, self._rest = 0.0, REST
