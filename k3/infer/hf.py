"""How a pass of a `transformers` model reads and writes the paged KV cache.

A model that packs attends to the cache in place, all sequences in one row. Any other gets a cache
of the library's own, gathered from ours for the pass. Which way gives the model's true outputs is
found by trying each on a few tokens.
"""

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin as RecurrentLayer

from k3.checkpoint import published
from k3.checkpoint.read import loads_anywhere
from k3.errors import UserError
from k3.kernels.paged_attention import paged_attention
from k3.model.cache import Ints, PagedCache, Window, runs
from k3.model.causal import CausalLM, Output
from k3.model.hf import BF16_TOLERANCE, TransformersLM
from k3.model.hf_attention import AttentionCall
from k3.records.batch import Batch, offsets

Way = Literal["packed", "padded", "stepwise", "uncached"]
"""From the fastest down. `stepwise` is `padded` for layers that go on from a state only by single
tokens, as Mamba's do; for more, it reads the sequence again. `uncached` always does."""
Forward = Callable[[Batch, Window], Tensor]
"""Returns the head's input."""

TOLERANCE, MXFP8_TOLERANCE = 1e-3, 0.05
"""Of a way's relative error. Rounding activations can turn a last bit into a whole step."""


@dataclass
class Decoder:
    model: TransformersLM
    way: Way
    token_bytes: int = 0

    def __call__(self, batch: Batch, window: Window) -> Output:
        if self.way == "packed":
            attend = partial(_attend, window, Counter())
            positions = self._within_context(window.positions)
            return self.model.run(batch.tokens[None], positions[None], attend)
        window.append("tokens", batch.tokens)
        counts, pasts = window.cu_seqlens.diff().numpy(), window.past.numpy()
        groups: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
        for sequence, (count, past) in enumerate(zip(counts.tolist(), pasts.tolist(), strict=True)):
            steps = self.way == "stepwise" and (count == 1 or window.tentative)
            resumes = past > 0 and (steps or self.way == "padded")
            groups[count, 0 if resumes else past, resumes].append(sequence)
        outputs, order = [], []
        for (count, _, resumes), sequences in groups.items():
            part = _Rectangle(window, np.array(sequences), count, resumes)
            outputs.append(self._run(part))
            order.append(part.tokens)
        back = torch.from_numpy(np.concatenate(order).argsort()).to(self.model.device)
        hidden, low, middle, high = (
            torch.cat(parts)[back]
            for parts in zip(*((o.hidden, *o.taps) for o in outputs), strict=True)
        )
        return Output(hidden, (low, middle, high))

    def _within_context(self, positions: Tensor) -> Tensor:
        """Only a draft's guesses go beyond it, and the reply ends before those."""
        context = self.model.context
        return (positions.clamp(max=context - 1) if context else positions).to(self.model.device)

    def _run(self, part: "_Rectangle") -> Output:
        window, options = part.window, dict[str, Any]()
        places = part.read_from[:, None] + np.arange(part.width)
        tokens = window.cache.histories["tokens"][part.slots(places)]
        if self.way != "uncached":
            cache = part.gather(self.model)
            options = {"cache": cache, "use_cache": True, "attention_mask": part.padding()}
        output = self.model.run(tokens, self._within_context(torch.from_numpy(places)), **options)
        if self.way != "uncached":
            part.scatter(cache)
        return output.map(lambda x: x.unflatten(0, places.shape)[:, -part.count :].flatten(0, 1))


def _attend(window: Window, calls: Counter[nn.Module], call: AttentionCall) -> Tensor:
    # A looped model runs one module several times in a pass, on other keys each time.
    calls[call.module] += 1
    layer = (call.module, calls[call.module])
    stored = torch.float32 if call.v.is_cpu else call.v.dtype
    keys = window.append((layer, "keys"), call.k.to(stored))
    values = window.append((layer, "values"), call.v.to(stored))
    sliding = chunk = None
    if size := call.window:
        slides = call.visible(*torch.tensor([size, size - 1], device=call.q.device))
        sliding, chunk = (size, None) if slides else (None, size)
    visible = window.visible(sliding, chunk)
    return paged_attention(call.q, keys, values, visible, call.scale, call.softcap, call.sinks)


class _RecordingCache(DynamicCache):
    """Keeps each layer's new keys and values, of which a sliding window may drop some at once."""

    def __init__(self, model: TransformersLM) -> None:
        super().__init__(config=model.module.config)
        self.new: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.new[layer_idx] = key_states, value_states
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


@dataclass(frozen=True)
class _State:
    """Names a recurrent layer's state in our cache, which holds it in fp32."""

    layer: int
    kind: Literal["conv", "recurrent"]
    index: int
    dtype: torch.dtype


class _Rectangle:
    """Sequences of a pass with equally many new tokens. Their pasts are padded on the left."""

    def __init__(self, window: Window, sequences: Ints, count: int, resumes: bool) -> None:
        """Unless it `resumes`, the sequences are equally long, and are read from their start."""
        self.window, self.count = window, count
        self.rows, past = window.rows.numpy()[sequences], window.past.numpy()[sequences]
        self.read_from = past if resumes else np.zeros_like(past)
        self.width = count if resumes else count + int(past[0])
        self.tokens = runs(window.cu_seqlens.numpy()[sequences], np.full_like(sequences, count))
        """Their places in the pass."""
        longest = int(self.read_from.max())
        self._past = np.arange(longest) - (longest - self.read_from[:, None])

    def slots(self, places: Ints) -> Tensor:
        cache = self.window.cache
        assert isinstance(cache, PagedCache)
        return torch.from_numpy(cache.table[self.rows[:, None], places]).to(cache.device)

    def padding(self) -> Tensor | None:
        cache = self.window.cache
        attends = any(isinstance(key, tuple) for key in cache.histories)
        if not (attends and (self._past < 0).any()):
            return None
        real = np.pad(self._past >= 0, [(0, 0), (0, self.width)], constant_values=True)
        return torch.from_numpy(real).long().to(cache.device)

    def gather(self, model: TransformersLM) -> _RecordingCache:
        ours, cache = self.window.cache, _RecordingCache(model)
        if not self._past.size:
            return cache
        slots, rows = self.slots(self._past.clip(min=0)), torch.from_numpy(self.rows)
        for layer in range(len(cache.layers)):
            if (layer, "keys") in ours.histories:
                keys, values = (ours.histories[layer, name][slots] for name in ("keys", "values"))
                cache.update(keys.transpose(1, 2), values.transpose(1, 2), layer)
        for key, states in ours.states.items():
            if isinstance(key, _State):
                put = (
                    cache.update_conv_state if key.kind == "conv" else cache.update_recurrent_state
                )
                put(states[rows].to(key.dtype), key.layer, key.index)
        if self.window.tentative:
            cache.activate_past_recording(recurrent_states_to_keep=self.count)  # type: ignore[no-untyped-call]
        return cache

    def scatter(self, cache: _RecordingCache) -> None:
        window = self.window
        slots = window.slots[torch.from_numpy(self.tokens)]
        for layer, pair in cache.new.items():
            for name, states in zip(("keys", "values"), pair, strict=True):
                new = states[:, :, -self.count :].transpose(1, 2).flatten(0, 1)
                window.append((layer, name), new, slots)
        layers = {i: x for i, x in enumerate(cache.layers) if isinstance(x, RecurrentLayer)}
        if window.tentative:
            window.replays.append(partial(self._rewind, layers))
        else:
            self._keep_states(layers, np.arange(len(self.rows)))

    def _rewind(self, layers: dict[int, RecurrentLayer], kept: Window, _: Tensor) -> None:
        """The library crops all sequences alike, so each count of rejected tokens takes a copy."""
        rejected = self.count - kept.cu_seqlens.diff().numpy()
        for count in np.unique(rejected).tolist():
            cropped = copy.deepcopy(layers)
            for layer in cropped.values():
                layer.crop(-count)
            self._keep_states(cropped, (rejected == count).nonzero()[0])

    def _keep_states(self, layers: dict[int, RecurrentLayer], members: Ints) -> None:
        rows = torch.from_numpy(self.rows[members])
        for key, state in _states(layers):
            self.window.carry(key, *state.shape[1:]).buffer[rows] = state[members].float()


def _states(layers: dict[int, RecurrentLayer]) -> Iterator[tuple[_State, Tensor]]:
    for number, layer in layers.items():
        for index, state in layer.conv_states.items():
            if state is not None:
                yield _State(number, "conv", index, state.dtype), state
        for index, state in layer.recurrent_states.items():
            if state is not None:
                yield _State(number, "recurrent", index, state.dtype), state


def require_draftable(folder: Path, with_weights: Callable[[], Path] | None = None) -> None:
    """Refuses a model that no EAGLE-3 draft can serve.

    Only a recurrent one has to be run. If it is large, that is left to the stage and its shards.
    """
    module = published.meta_module(folder)
    inputs = module.get_input_embeddings().get_parameter("weight").shape[1]
    outputs = module.get_output_embeddings().weight.shape[1]
    if inputs != outputs or inputs % 2:
        raise UserError(
            "draft: EAGLE-3 needs embeddings and a head of one even width, and this "
            f"{module.config.model_type} model's are {inputs} and {outputs}; leave `draft` out"
        )
    if not any(isinstance(x, RecurrentLayer) for x in DynamicCache(config=module.config).layers):
        return
    if not (with_weights and loads_anywhere(folder)):
        return
    # The plan of a run that starts from a stored model has only its small files.
    if any((whole := with_weights()).rglob("*.safetensors")):
        choose_decoder(published.load(whole), drafting=True)


def choose_decoder(model: CausalLM, drafting: bool) -> Decoder:
    """The fastest way that gives what the trainer computes. `drafting` also needs a rollback."""
    assert isinstance(model, TransformersLM)
    kind = model.module.config.model_type
    ways: list[Way] = ["packed", "padded", "stepwise"] if model.packs else ["padded", "stepwise"]
    for way in ways:
        if not (fault := _fault(decoder := Decoder(model, way), tentative=False)):
            break
    else:
        logging.getLogger(__name__).warning(
            "%s: its cache is of no kind that k3 knows (%s), so sampling reads the whole sequence "
            "again for each token",
            *(kind, fault),
        )
        decoder = Decoder(model, "uncached")
    if drafting and decoder.way != "packed" and (fault := _fault(decoder, tentative=True)):
        raise UserError(
            f"a model of type {kind} cannot speculate: its state cannot be rolled back ({fault})"
        )
    return decoder


def stand_in_fault(model: CausalLM, forward: Forward) -> str | None:
    """What is wrong with `forward` in the place of the model's layers, if anything is."""
    assert isinstance(model, TransformersLM)
    return _fault(Decoder(model, "packed"), False, forward)


@torch.inference_mode()
def _fault(decoder: Decoder, tentative: bool, forward: Forward | None = None) -> str | None:
    """Runs two sequences through each kind of pass, and measures what a token takes."""
    model, cache = decoder.model, PagedCache(2, decoder.model.device)
    tokens = torch.randint(model.vocab_size, (2, 12), generator=torch.Generator().manual_seed(0))
    expected = model(Batch.of(tokens.tolist()).to(model.device)).hidden.unflatten(0, (2, -1))
    tolerance = MXFP8_TOLERANCE if model.precision.activations else TOLERANCE
    tolerance = max(tolerance, BF16_TOLERANCE * model.in_bf16)
    # A pass's tokens for each sequence, and how many of them stay.
    passes: list[tuple[list[int], list[int] | None]] = [([2, 5], None), ([3, 1], None)]
    passes += [([3, 3], [1, 3])] * tentative + [([1, 1], None)] * (decoder.way != "packed")
    for counts, kept in passes:
        spans = [slice(a, a + n) for a, n in zip(cache.lengths.tolist(), counts, strict=True)]
        fed, wanted = (
            torch.cat([row[span] for row, span in zip(rows, spans, strict=True)])
            for rows in (tokens, expected)
        )
        batch = Batch(fed, offsets(counts)).to(model.device)
        try:
            window = cache.extend(batch.cu_seqlens, tentative=bool(kept))
            hidden = forward(batch, window) if forward else decoder(batch, window).hidden
            if kept:
                cache.commit(torch.tensor(kept))
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"{type(error).__name__}: {error}"
        if not (error_size := float((hidden - wanted).norm() / wanted.norm())) <= tolerance:
            return f"its outputs are off by {error_size:.1%}"
    decoder.token_bytes = cache.token_bytes
    return "it forgets its state" if decoder.way == "padded" and _forgets(decoder, cache) else None


def _forgets(decoder: Decoder, cache: PagedCache) -> bool:
    """A few tokens leave too faint a state to miss. NaN cannot be missed."""
    recurrent = [key for key in cache.states if isinstance(key, _State) and key.kind == "recurrent"]
    if not recurrent:
        return False
    for key in recurrent:
        cache.states[key].fill_(torch.nan)
    batch = Batch.of([[0, 0], [0, 0]]).to(cache.device)
    return not decoder(batch, cache.extend(batch.cu_seqlens)).hidden.isnan().any()
