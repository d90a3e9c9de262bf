"""Speculative decoding, whose output has exactly the target's distribution."""

import torch
from torch import Tensor

from k3.infer.sampler import Sampler
from k3.infer.target import Target
from k3.model import Cache
from k3.records.batch import Batch


class Speculator:
    def __init__(self, target: Target, cache: Cache, sampler: Sampler, depth: int) -> None:
        self.target, self.cache, self.sampler, self.depth = target, cache, sampler, depth
        self.draft_cache = Cache(len(cache.lengths), cache.device)

    def step(self, rows: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One pass of the target over each row's unread token `last` and the draft's guesses.

        Returns tokens [rows, depth + 1], their logits, and how many of each row are valid.
        The caller commits to the cache as many as it keeps.
        """
        guesses, q = self._draft(rows, last)
        inputs = torch.cat([last[:, None], guesses], 1)
        batch = Batch(inputs.flatten(), torch.arange(len(rows) + 1) * inputs.shape[1])
        hidden = self.target.feed(self.cache, rows, batch, tentative=True)
        logits = self.target.logits(hidden).view(*inputs.shape, -1)
        p = self.sampler.distribution(logits)

        # A guess stands with probability min(1, p / q); the first to fall is redrawn from (p − q)⁺.
        p_guess, q_guess = (x.gather(2, guesses[..., None])[..., 0] for x in (p, q))
        accepted = (self.sampler.uniform(*guesses.shape) * q_guess < p_guess).cumprod(1).sum(1)
        each = torch.arange(len(rows), device=p.device)
        q = torch.nn.functional.pad(q, (0, 0, 0, 1))
        p, q = p[each, accepted], q[each, accepted]
        residual = (p - q).clamp(min=0)
        tokens = inputs.roll(-1, 1)
        tokens[each, accepted] = self.sampler.draw(residual.where(residual.any(1, True), p))
        return tokens, logits, accepted.cpu() + 1

    def _draft(self, rows: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """Guesses [rows, depth] and their distributions [rows, depth, vocabulary]."""
        model, known = self.target.model, self.cache.lengths[rows]
        assert model.mtp is not None

        # First the draft reads the target's true features for all that was accepted since.
        behind = known - self.draft_cache.lengths[rows]
        cu_seqlens = torch.cat([behind.new_zeros(1), behind.cumsum(0)])
        window = self.draft_cache.extend(cu_seqlens, rows)
        features = self.cache.histories["features"][window.slots]
        tokens = self.cache.histories["tokens"][window.slots].roll(-1)
        ends = cu_seqlens[1:] - 1
        tokens[ends] = last

        guesses: list[Tensor] = []
        distributions = []
        for _ in range(self.depth):
            if guesses:
                cu_seqlens, ends = torch.arange(len(rows) + 1), torch.arange(len(rows))
                window = self.draft_cache.extend(cu_seqlens, rows)
            hidden, features, _ = model.mtp.predict(
                features, model.embed_tokens(tokens), cu_seqlens, window
            )
            distributions.append(self.sampler.distribution(self.target.logits(hidden[ends])))
            features, tokens = features[ends], self.sampler.draw(distributions[-1])
            guesses.append(tokens)
        # The draft has no recurrent state, so forgetting its guesses is only a change of length.
        self.draft_cache.lengths[rows] = known
        return torch.stack(guesses, 1), torch.stack(distributions, 1)
