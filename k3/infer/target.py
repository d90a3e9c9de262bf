"""The model that is sampled from, with its KV cache: the one place that knows its kind."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.errors import UserError
from k3.infer import compiled
from k3.kernels.dispatch import use_native
from k3.kernels.transfer import upload
from k3.model import K3, Cache
from k3.model.cache import Ints, PagedCache, Window
from k3.model.causal import CausalLM, Output
from k3.model.device import autocast, computes_in_bf16
from k3.model.eagle import Eagle, stack_outputs
from k3.model.layer import MTP
from k3.records.batch import Batch, offsets


def draft_of(model: CausalLM) -> MTP | Eagle:
    draft = model.mtp if isinstance(model, K3) else getattr(model, "draft", None)
    if draft is None:
        lacks = "MTP layer" if isinstance(model, K3) else "EAGLE-3 head"
        raise UserError(f"this model has no {lacks} to draft with; a recipe's `draft` trains one")
    return draft


def hidden_states(model: CausalLM, batch: Batch, most: int) -> Tensor:
    """Without gradients. K3 reads one long text through its cache, `most` tokens at a time.

    It may have been trained with the text split over many ranks, and this rank has all of it.
    """
    is_long_text = len(batch.cu_seqlens) == 2 and len(batch.tokens) > most and not batch.images
    if not (is_long_text and isinstance(model, K3)):
        whole: Tensor = model(batch).hidden
        return whole
    kept, parts = Cache(1, model.device), []
    for first in range(0, len(batch.tokens), most):
        tokens = batch.tokens[first : first + most]
        experts = None if batch.experts is None else batch.experts[first : first + most]
        part = Batch(tokens, offsets([len(tokens)]), experts=experts)
        parts.append(model(part, kept.extend(part.cu_seqlens)).hidden)
    return torch.cat(parts)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


class Target:
    """Beside the keys and values, its cache holds what later steps need of each token."""

    def __init__(self, model: CausalLM, drafting: bool, recording: bool = False) -> None:
        self.model, self.draft = model, draft_of(model) if drafting else None
        self.recording = recording
        self._forward: Callable[[Batch, Window], Output] = model
        self.token_bytes = 0
        """What a token takes of a paged cache; 0 for K3, whose latents are small."""
        if not isinstance(model, K3):
            from k3.infer.hf import choose_decoder  # Late: `transformers` takes seconds to import.

            self._forward = decoder = choose_decoder(model, drafting)
            self.token_bytes = decoder.token_bytes
        self.cache = self.new_cache()
        self.compiled: compiled.Compiled | None = None
        """Takes the modules' place while the model is `held`."""

    @contextmanager
    def held(self, compute: Compute, serving: bool) -> Iterator[None]:
        model, compiles = self.model, self._compiles(compute)
        wished = serving and compute.engine.serve.int8
        in_int8 = wished and compiles and not isinstance(model, K3)
        if wished and not in_int8:
            _warn_once("engine.serve.int8 is only for a compiled Llama-family model")
        with ExitStack() as stack:
            if not in_int8:
                with autocast(compute):
                    stack.enter_context(model.held())
            if compiles:
                self.compiled = compiled.Compiled(model, self.draft, self.recording, in_int8)
                stack.callback(setattr, self, "compiled", None)
            yield

    def _compiles(self, compute: Compute) -> bool:
        if not (compute.engine.compiled and use_native(next(self.model.parameters()))):
            return False
        obstacle = "compute.precision is bf16" if computes_in_bf16(compute) else None
        obstacle = obstacle or compiled.obstacle(self.model) or self._compiled_fault
        if obstacle and self.model.mesh.world.rank == 0:
            _warn_once(f"decoding through Python, which is slower: {obstacle}")
        return not obstacle

    @cached_property
    def _compiled_fault(self) -> str | None:
        """`transformers` may change a layer from one release to the next."""
        if isinstance(self.model, K3):
            return None
        from k3.infer.hf import stand_in_fault

        forward = compiled.Compiled(self.model, None, recording=False, in_int8=False).forward
        return stand_in_fault(self.model, forward)

    def new_cache(self, rows: int = 0) -> Cache:
        return (Cache if isinstance(self.model, K3) else PagedCache)(rows, self.model.device)

    def read(self, rows: Ints, batch: Batch) -> Tensor:
        hidden = self.feed(rows, batch)
        self._note(rows, hidden, batch.cu_seqlens.numpy()[1:] - 1)
        return hidden

    def feed(self, rows: Ints, batch: Batch, *, tentative: bool = False) -> Tensor:
        """Returns the head's input, [tokens, hidden_size]."""
        if (device := self.cache.device).type != "cpu":
            images = batch.images and batch.images.to(device)
            batch = Batch(upload(batch.tokens, device), batch.cu_seqlens, images)
        window = self.cache.extend(batch.cu_seqlens, torch.from_numpy(rows), tentative=tentative)
        return self._pass(batch, window)

    def decode(self, batch: Batch, window: Window) -> None:
        """`read` for a CUDA graph: a token for each row, in a window that is on the device."""
        hidden = self._pass(batch, window)
        self.cache.states["hidden"].index_copy_(0, window.rows, hidden.float())

    def _pass(self, batch: Batch, window: Window) -> Tensor:
        window.carry("hidden", self.model.hidden_size)
        if self.compiled:
            return self.compiled.forward(batch, window)
        output = self._forward(batch, window)
        if isinstance(self.model, K3):
            window.append("experts", output.experts)
        if self.draft:
            window.append("tokens", batch.tokens)
            window.append("features", self.draft.features(output.taps))
        if self.recording:
            window.append("outputs", stack_outputs(output))
        return output.hidden

    def history(self, key: str, rows: Ints) -> Sequence[Tensor]:
        """For each row, that entry of all its tokens."""
        lengths = self.cache.lengths.numpy()[rows]
        slots = self.cache.slots(rows, np.zeros_like(rows), lengths)
        return torch.split(self.cache.histories[key].index_select(0, slots).cpu(), lengths.tolist())

    def commit(self, rows: Ints, hidden: Tensor, firsts: Ints, counts: Ints) -> None:
        """Keeps `counts[i]` tokens of each tentative sequence, whose `hidden` is at `firsts[i]`."""
        self.cache.commit(torch.from_numpy(counts))
        self._note(rows, hidden, firsts + counts - 1)

    def _note(self, rows: Ints, hidden: Tensor, lasts: Ints) -> None:
        """The last output is a state like any other, so a cached prompt needs no pass at all."""
        if hidden.shape[0] > len(rows):
            hidden = hidden.index_select(0, self._index(lasts))
        self.cache.states["hidden"].index_copy_(0, self._index(rows), hidden.float())

    def next_logits(self, rows: Ints) -> Tensor:
        return self.logits(self.cache.states["hidden"].index_select(0, self._index(rows)))

    def logits(self, hidden: Tensor) -> Tensor:
        if self.compiled:
            return self.compiled.logits(hidden)
        logits: Tensor = self.model.lm_head(hidden)
        return logits.float()

    def guess(
        self, features: Tensor, tokens: Tensor, window: Window, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The draft's step: at each sequence's end, its logits and the features for another."""
        if self.compiled:
            return self.compiled.guess(features, tokens, window, ends)
        draft, embeddings = self.draft, self.model.embed_tokens(tokens)
        assert draft is not None
        hidden, features, _ = draft.predict(features, embeddings, window.cu_seqlens, window)
        if len(hidden) > len(ends):
            hidden, features = hidden.index_select(0, ends), features.index_select(0, ends)
        return draft.logits(hidden) if isinstance(draft, Eagle) else self.logits(hidden), features

    def _index(self, values: Ints) -> Tensor:
        return upload(torch.from_numpy(values), self.cache.device)
