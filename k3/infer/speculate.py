"""Speculative decoding, which writes the very tokens that plain decoding would.

Costs are counted in plain passes of the target, never by a clock, so a run repeats exactly.

The draft guesses with the noise that the target will sample with, and a guess stands if the target
draws the same token. So the draft can be switched on and off at any step, and may be any model.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from k3.infer.sampler import Sampler, Written
from k3.infer.target import Target
from k3.kernels.transfer import upload
from k3.model.cache import Ints
from k3.records.batch import Batch

CHECK = 1.4
"""The cost of a pass over several guesses, with its replay."""
GUESS_LAYERS = 1.3
"""A guess costs as much as so many layers: the draft's own, and the head."""
EDGES = np.log([0.2, 0.5, 0.8, 0.95, 0.99])
"""Guesses are graded by the log-probability that the draft gave them."""
MEMORY = 0.99
DEBT, PAUSE = 4.0, 32
"""Speculation that has lately lost `DEBT` passes is paused for `PAUSE`."""


class Pace:
    """How far the draft is worth running, judged by how its recent guesses fared."""

    def __init__(self, layers: int) -> None:
        self.guess = GUESS_LAYERS / layers
        self.floor = min(0.7, 1.7 * self.guess)
        """The least chance that a line of guesses stands, for which one more is worth its cost."""
        self._right, self._tried = np.zeros((2, len(EDGES) + 1))
        self._balance, self._pause = 0.0, 0

    def paused(self) -> bool:
        """Asked once a pass."""
        self._pause -= 1
        return self._pause >= 0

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

    def release(self, rows: Ints) -> None:
        self.cache.release(rows)
        self._read[rows] = 0

    def step(self, rows: Ints) -> None:
        """One pass of the target over each row's unread token and the draft's guesses."""
        known = self.target.cache.lengths.numpy()[rows]
        inputs, confidence = self._draft(rows, known)
        width = inputs.shape[1]
        bounds = np.arange(len(rows) + 1) * width
        batch = Batch(torch.from_numpy(inputs.ravel()), torch.from_numpy(bounds))
        hidden = self.target.feed(rows, batch, tentative=True)
        positions = (known[:, None] + np.arange(1, width + 1)).ravel()
        draws = self.sampler.draw(self.target.logits(hidden), rows.repeat(width), positions)
        right = draws.tokens.reshape(inputs.shape)[:, :-1] == inputs[:, 1:]
        accepted = right.cumprod(1).sum(1)
        kept = self.written.extend(rows, draws, accepted + 1)
        if self.pace:
            self.pace.learn(confidence, accepted)
        self.target.commit(rows, hidden, bounds[:-1], kept)

    def _draft(self, rows: Ints, known: Ints) -> tuple[Ints, NDArray[np.float32]]:
        """[rows, 1 + guesses]: the unread token and the guesses; and their log-probabilities."""
        draft, histories, device = self.target.draft, self.target.cache.histories, self.cache.device
        assert draft is not None
        line, confidence, standing = [self.written.last(rows)], [], np.ones(len(rows))

        # First the draft reads the target's true features for all that was accepted since.
        behind = known - self._read[rows]
        self.cache.release(rows[behind > CONTEXT])
        behind = behind.clip(max=CONTEXT)
        self._read[rows] = known
        settled = self.cache.lengths.numpy()[rows] + behind
        slots = self.target.cache.slots(rows, known - behind, behind)
        bounds = torch.from_numpy(np.append(0, behind.cumsum()))
        ends = upload(bounds[1:] - 1, device)
        features = histories["features"].index_select(0, slots)
        tokens = histories["tokens"].index_select(0, slots).roll(-1)
        tokens.index_copy_(0, ends, upload(torch.from_numpy(line[0]), device))

        index, singles = torch.from_numpy(rows), torch.arange(len(rows) + 1)
        for ahead in range(1, self.depth + 1):
            window = self.cache.extend(bounds, index)
            embeddings = self.target.model.embed_tokens(tokens)
            hidden, features, _ = draft.predict(features, embeddings, bounds, window)
            if len(hidden) > len(rows):
                hidden, features = hidden.index_select(0, ends), features.index_select(0, ends)
            draws = self.sampler.draw(self.target.draft_logits(hidden), rows, known + ahead)
            line.append(draws.tokens)
            confidence.append(draws.log_probs)
            if self.pace:
                standing *= self.pace.chances(draws.log_probs)
                standing *= self.written.goes_on(rows, draws.tokens, ahead + 1)
                if standing.sum() < self.pace.floor * len(rows):
                    break
            tokens, bounds = upload(torch.from_numpy(draws.tokens), device), singles
        # The draft has no recurrent state, so forgetting its guesses is only a change of length.
        self.cache.lengths.numpy()[rows] = settled
        return np.stack(line, 1), np.stack(confidence, 1)
