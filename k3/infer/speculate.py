"""Speculative decoding, which writes the very tokens that plain decoding would.

Costs are counted in plain passes of the target, never by a clock, so a run repeats exactly.

The draft guesses with the noise that the target will sample with, and a guess stands if the target
draws the same token. So the draft can be switched on and off at any step, and may be any model.
"""

import math
from bisect import bisect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k3.infer.sampler import Sampler, Written
from k3.infer.target import Target
from k3.kernels.transfer import upload
from k3.model.cache import Ints, bounds_of
from k3.model.eagle import Eagle
from k3.records.batch import Batch

CHECK, GUESS_LAYERS = 1.8, 1.3
"""K3's pass over several guesses, with its replay; and its guess, as so many layers."""
EDGES = [math.log(chance) for chance in (0.2, 0.5, 0.8, 0.95, 0.99)]
"""Guesses are graded by the log-probability that the draft gave them."""
MEMORY = 0.99
DEBT, PAUSE = 4.0, 32
"""Speculation that has lately lost `DEBT` passes is paused for `PAUSE`."""


class Pace:
    """How far the draft is worth running, judged by how its recent guesses fared.

    It sees a few rows at most, for which lists are quicker than arrays.
    """

    def __init__(self, guess: float, check: float) -> None:
        """The cost of each guess, and of the pass that checks them."""
        self.guess, self.check = guess, check
        self.floor = min(0.7, 1.7 * guess)
        """The least chance that a line of guesses stands, for which one more is worth its cost."""
        self._right, self._tried = ([0.0] * (len(EDGES) + 1) for _ in range(2))
        self._balance, self._pause = 0.0, 0

    @classmethod
    def of(cls, target: Target) -> "Pace":
        if not isinstance(target.draft, Eagle):
            return cls(GUESS_LAYERS / len(target.model.layers), CHECK)
        own, whole = (sum(w.numel() for w in m.parameters()) for m in (target.draft, target.model))
        # A guess reads the draft's weights, and checking it takes a little more than that again.
        return cls(2.5 * own / whole, 1.0)

    def paused(self) -> bool:
        """Asked once a pass."""
        self._pause -= 1
        return self._pause >= 0

    def chances(self, log_probs: Sequence[float]) -> list[float]:
        """That the target draws each of these guesses, if it drew those before them."""
        grades = [bisect(EDGES, log_prob) for log_prob in log_probs]
        return [(self._right[grade] + 1) / (self._tried[grade] + 1) for grade in grades]

    def learn(self, log_probs: Sequence[Sequence[float]], accepted: Sequence[int]) -> None:
        """log_probs: [rows, guesses]. What follows a row's first wrong guess was never tried."""
        self._right = [count * MEMORY for count in self._right]
        self._tried = [count * MEMORY for count in self._tried]
        for line, right in zip(log_probs, accepted, strict=True):
            for place, log_prob in enumerate(line[: right + 1]):
                self._tried[grade := bisect(EDGES, log_prob)] += 1
                self._right[grade] += place < right
        gain = sum(accepted) / len(accepted) + 1 - self.check - self.guess * len(log_probs[0])
        self._balance = 0.9 * self._balance + gain
        if self._balance < -DEBT:
            self._balance, self._pause = 0.0, PAUSE


CONTEXT = 256
"""A draft that is further behind, as after a long prompt, reads only so many tokens."""


class Speculator:
    def __init__(
        self, target: Target, sampler: Sampler, written: Written, depth: int, pace: Pace | None
    ) -> None:
        """With a `pace`, the draft stops short of `depth` once its guesses are in doubt."""
        self.target, self.sampler, self.written = target, sampler, written
        self.depth, self.pace = depth, pace
        self.cache = target.new_cache(len(sampler.seeds))
        self._read = np.zeros_like(sampler.seeds)
        """How far the draft has followed each row."""
        self._indices = torch.arange(len(sampler.seeds), device=self.cache.device)

    def release(self, rows: Ints) -> None:
        self.cache.release(rows)
        self._read[rows] = 0

    def step(self, rows: Ints) -> None:
        """One pass of the target over each row's unread token and the draft's guesses."""
        known = self.target.cache.lengths.numpy()[rows]
        inputs, confidence = self._draft(rows, known)
        width = inputs.shape[1]
        bounds = np.arange(0, inputs.size + 1, width)
        batch = Batch(torch.from_numpy(inputs.ravel()), torch.from_numpy(bounds))
        hidden = self.target.feed(rows, batch, tentative=True)
        positions = (known[:, None] + np.arange(1, width + 1)).ravel()
        draws = self.sampler.draw(self.target.logits(hidden), rows.repeat(width), positions)
        # After the last guess stands a -1, which is never drawn.
        guesses = np.full_like(inputs, -1)
        guesses[:, :-1] = inputs[:, 1:]
        accepted = (draws.tokens.reshape(inputs.shape) == guesses).argmin(1)
        kept = self.written.extend(rows, draws, accepted + 1)
        if self.pace:
            self.pace.learn(list(zip(*confidence, strict=True)), accepted.tolist())
        self.target.commit(rows, hidden, bounds[:-1], kept)

    def _draft(self, rows: Ints, known: Ints) -> tuple[Ints, list[list[float]]]:
        """[rows, 1 + guesses]: the unread token and the guesses; and their log-probabilities,
        [guesses, rows]."""
        line, confidence = [self.written.last(rows)], []
        endings, standing = self.written.endings(rows), [1.0] * len(rows)
        logits, features = self._catch_up(rows, known, line[0])
        windows, each_row = self.cache.ahead(rows, self.depth - 1), self._indices[: len(rows)]
        for ahead in range(1, self.depth + 1):
            if ahead > 1:
                tokens = upload(torch.from_numpy(line[-1]), self.cache.device)
                logits, features = self.target.guess(features, tokens, next(windows), each_row)
            draws = self.sampler.draw(logits, rows, known + ahead)
            line.append(draws.tokens)
            if not self.pace:
                continue
            confidence.append(draws.log_probs.tolist())
            each = zip(
                standing,
                self.pace.chances(confidence[-1]),
                draws.tokens.tolist(),
                endings,
                strict=True,
            )
            standing = [
                before * chance * (guess not in stops and ahead + 1 < room)
                for before, chance, guess, (stops, room) in each
            ]
            if sum(standing) < self.pace.floor * len(rows):
                break
        return np.array(line).T.copy(), confidence

    def _catch_up(self, rows: Ints, known: Ints, unread: Ints) -> tuple[Tensor, Tensor]:
        """The first guess, from the target's true features for all that was accepted lately."""
        histories, device = self.target.cache.histories, self.cache.device
        behind = known - self._read[rows]
        if np.count_nonzero(far := behind > CONTEXT):
            self.cache.release(rows[far])
            behind[far] = CONTEXT
        self._read[rows] = known
        slots, bounds = self.target.cache.slots(rows, known - behind, behind), bounds_of(behind)
        ends = upload(torch.from_numpy(bounds[1:] - 1), device)
        features = histories["features"].index_select(0, slots)
        tokens = histories["tokens"].index_select(0, slots).roll(-1)
        tokens.index_copy_(0, ends, upload(torch.from_numpy(unread), device))
        window = self.cache.extend(torch.from_numpy(bounds), torch.from_numpy(rows))
        return self.target.guess(features, tokens, window, ends)
