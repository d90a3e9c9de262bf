"""A forward pass with a cache, which also notes what later steps need of each token."""

import torch
from torch import Tensor

from k3.model import K3, Cache
from k3.model.cache import Ints
from k3.records.batch import Batch


class Target:
    def __init__(self, model: K3, drafting: bool) -> None:
        self.model, self.drafting = model, drafting
        self.cache = Cache(0, model.device)

    def read(self, rows: Ints, batch: Batch) -> None:
        self._note(rows, self.feed(rows, batch), batch.cu_seqlens.numpy()[1:] - 1)

    def feed(self, rows: Ints, batch: Batch, *, tentative: bool = False) -> Tensor:
        """Returns the head's input, [tokens, width]."""
        if self.cache.device.type != "cpu":
            batch = batch.to(self.cache.device)
        window = self.cache.extend(batch.cu_seqlens, torch.from_numpy(rows), tentative=tentative)
        output = self.model(batch, window)
        window.carry("hidden", self.model.config.width)
        window.append("experts", output.experts)
        if self.drafting and self.model.mtp:
            window.append("tokens", batch.tokens)
            window.append("features", self.model.mtp.features(output.taps))
        hidden: Tensor = output.hidden
        return hidden

    def commit(self, rows: Ints, hidden: Tensor, firsts: Ints, counts: Ints) -> None:
        """Keeps `counts[i]` tokens of each tentative sequence, whose `hidden` is at `firsts[i]`."""
        self.cache.commit(torch.from_numpy(counts))
        self._note(rows, hidden, firsts + counts - 1)

    def _note(self, rows: Ints, hidden: Tensor, lasts: Ints) -> None:
        """The last output is a state like any other, so a cached prompt needs no pass at all."""
        if len(hidden) > len(rows):
            hidden = hidden.index_select(0, self._index(lasts))
        self.cache.states["hidden"].index_copy_(0, self._index(rows), hidden.float())

    def next_logits(self, rows: Ints) -> Tensor:
        return self.logits(self.cache.states["hidden"].index_select(0, self._index(rows)))

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits.float()

    def _index(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.cache.device)
