"""Speculative decoding, which writes the very tokens that plain decoding would.

The draft guesses with the noise that the target will sample with, and a guess stands if the target
draws the same token. So the draft can be switched on and off at any step, and may be any model.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from k3.infer.pace import Pace
from k3.infer.sampler import Sampler
from k3.infer.target import Target
from k3.infer.written import Written
from k3.model import Cache
from k3.model.cache import Ints
from k3.records.batch import Batch

CONTEXT = 256
"""A draft that is further behind, as after a long prompt, reads only so many tokens."""


class Speculator:
    def __init__(
        self, target: Target, sampler: Sampler, written: Written, depth: int, pace: Pace | None
    ) -> None:
        """With a `pace`, the draft stops short of `depth` once its guesses are in doubt."""
        self.target, self.sampler, self.written = target, sampler, written
        self.depth, self.pace = depth, pace
        self.cache = Cache(len(sampler.seeds), target.cache.device)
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
        model, histories, device = self.target.model, self.target.cache.histories, self.cache.device
        assert model.mtp is not None
        line, confidence, standing = [self.written.last(rows)], [], np.ones(len(rows))

        # First the draft reads the target's true features for all that was accepted since.
        behind = known - self._read[rows]
        self.cache.release(rows[behind > CONTEXT])
        behind = behind.clip(max=CONTEXT)
        self._read[rows] = known
        settled = self.cache.lengths.numpy()[rows] + behind
        slots = self.target.cache.slots(rows, known - behind, behind)
        bounds = torch.from_numpy(np.append(0, behind.cumsum()))
        ends = (bounds[1:] - 1).to(device)
        features = histories["features"].index_select(0, slots)
        tokens = histories["tokens"].index_select(0, slots).roll(-1)
        tokens.index_copy_(0, ends, torch.from_numpy(line[0]).to(device))

        index, singles = torch.from_numpy(rows), torch.arange(len(rows) + 1)
        for ahead in range(1, self.depth + 1):
            window = self.cache.extend(bounds, index)
            hidden, features, _ = model.mtp.predict(
                features, model.embed_tokens(tokens), bounds, window
            )
            if len(hidden) > len(rows):
                hidden, features = hidden.index_select(0, ends), features.index_select(0, ends)
            draws = self.sampler.draw(self.target.logits(hidden), rows, known + ahead)
            line.append(draws.tokens)
            confidence.append(draws.log_probs)
            if self.pace:
                standing *= self.pace.chances(draws.log_probs)
                standing *= self.written.goes_on(rows, draws.tokens, ahead + 1)
                if standing.sum() < self.pace.floor * len(rows):
                    break
            tokens, bounds = torch.from_numpy(draws.tokens).to(device), singles
        # The draft has no recurrent state, so forgetting its guesses is only a change of length.
        self.cache.lengths.numpy()[rows] = settled
        return np.stack(line, 1), np.stack(confidence, 1)
