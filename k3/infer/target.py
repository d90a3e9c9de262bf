"""A forward pass with a cache, which also notes what later steps need of each token."""

from dataclasses import dataclass

from torch import Tensor

from k3.model import K3, Cache
from k3.records.batch import Batch


@dataclass(frozen=True)
class Target:
    model: K3
    drafting: bool

    def feed(self, cache: Cache, rows: Tensor, batch: Batch, *, tentative: bool = False) -> Tensor:
        """Returns the head's input, [tokens, width]."""
        batch = batch.to(cache.device)
        window = cache.extend(batch.cu_seqlens, rows, tentative=tentative)
        output = self.model(batch, window)
        window.append("experts", output.experts)
        if self.drafting and self.model.mtp:
            window.append("tokens", batch.tokens)
            window.append("features", self.model.mtp.features(output.taps))
        hidden: Tensor = output.hidden
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(hidden)
        return logits.float()
