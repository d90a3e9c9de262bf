"""The built-in engine: batched, cached, and speculative when asked."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.config.compute import Compute
from k3.infer.engine import Completion, Finish, Request, Sampling
from k3.infer.prefill import Retained, prefill, prefix_of
from k3.infer.sampler import Sampler
from k3.infer.speculate import Speculator
from k3.infer.target import Target
from k3.kernels.head import head_log_probs
from k3.model import K3, Cache
from k3.model.device import autocast
from k3.records.batch import Batch, Example, micro_batches


class BuiltinEngine:
    def __init__(self, model: K3, compute: Compute, draft_tokens: int = 0) -> None:
        """With `draft_tokens`, the model's MTP layer proposes that many for each pass."""
        if draft_tokens and model.mtp is None:
            raise ValueError("this model has no MTP layer to draft with")
        self.model, self.compute, self.draft_tokens = model, compute, draft_tokens
        self.batch_size = compute.max_sequences
        self.version = 0
        self._target = Target(model, drafting=draft_tokens > 0)
        self._retained = Retained(Cache(0, model.device))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(weights)
        self.version += 1
        self._retained = Retained(Cache(0, self.model.device))

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        scores = []
        with self.model.frozen(), autocast(self.compute):
            for packed in micro_batches(examples, self.compute.micro_batch_tokens):
                batch = packed.to(self.model.device)
                used, values = batch.weights != 0, torch.zeros_like(batch.weights)
                values[used] = head_log_probs(
                    self.model(batch).hidden[used],
                    self.model.lm_head.weight,
                    batch.targets[used],
                    temperature,
                )
                scores += np.split(values.cpu().numpy(), batch.cu_seqlens[1:-1].numpy())
        return scores

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if any(request.max_tokens < 1 or not request.tokens for request in requests):
            raise ValueError("a request needs a prompt, and room for at least one token")
        sampler = Sampler(sampling.temperature, sampling.seed, self.model.device)
        completions = []
        with self.model.frozen(), torch.inference_mode(), autocast(self.compute):
            for first in range(0, len(requests), self.batch_size):
                completions += self._decode(
                    requests[first : first + self.batch_size], sampling, sampler
                )
        return completions

    def _decode(
        self, requests: Sequence[Request], sampling: Sampling, sampler: Sampler
    ) -> list[Completion]:
        target, config = self._target, self.model.config
        cache, logits = prefill(target, self._retained, requests, self.compute.micro_batch_tokens)
        speculator = Speculator(target, cache, sampler, self.draft_tokens)
        # Read back as an input, a sampled placeholder would claim a picture that is not there.
        stops = [sampling.stop, *([config.placeholder] if config.vision else [])]
        written = _Written([request.max_tokens for request in requests], stops, self.draft_tokens)

        def sample(logits: Tensor) -> None:
            tokens = sampler.draw(sampler.distribution(logits))
            written.extend(tokens[:, None], sampler.log_probs(logits, tokens)[:, None])

        sample(logits)
        while len(rows := written.open) > len(requests) * (1 - sampling.pause_at):
            last = written.last().to(cache.device)
            if self.draft_tokens:
                tokens, logits, valid = speculator.step(rows, last)
                cache.commit(written.extend(tokens, sampler.log_probs(logits, tokens), valid))
            else:
                batch = Batch(last, torch.arange(len(rows) + 1))
                sample(target.logits(target.feed(cache, rows, batch)))

        experts = cache.histories["experts"].cpu().numpy()
        completions = [
            written.completion(row, self.version, experts[row, :length].copy())
            for row, length in enumerate(cache.lengths.tolist())
        ]
        pairs = enumerate(zip(requests, completions, strict=True))
        self._retained = Retained(
            cache, {prefix_of(r, c.tokens[:-1]): row for row, (r, c) in pairs}
        )
        return completions


class _Written:
    """The tokens of a batch so far, and which of its rows are still open."""

    def __init__(self, limits: list[int], stops: list[int], spare: int) -> None:
        self.limits, self.stops = np.array(limits), stops
        self.tokens = np.zeros((len(limits), max(limits) + spare), np.int64)
        self.log_probs = np.zeros(self.tokens.shape, np.float32)
        self.lengths, self.passes = np.zeros_like(self.limits), np.zeros_like(self.limits)
        self.open = torch.arange(len(limits))

    def last(self) -> Tensor:
        rows = self.open.numpy()
        return torch.from_numpy(self.tokens[rows, self.lengths[rows] - 1])

    def extend(self, tokens: Tensor, log_probs: Tensor, valid: Tensor | None = None) -> Tensor:
        """tokens: [open rows, n]. Returns how many each keeps, up to a stop or its limit."""
        rows, new = self.open.numpy(), tokens.cpu().numpy()
        places = self.lengths[rows, None] + np.arange(new.shape[1])
        self.tokens[rows[:, None], places] = new
        self.log_probs[rows[:, None], places] = log_probs.cpu().numpy()
        ends = np.isin(new, self.stops) | (places + 1 >= self.limits[rows, None])
        until_end = (ends.cumsum(1) == 0).sum(1) + 1
        kept = np.minimum(until_end, 1 if valid is None else valid.numpy())
        self.lengths[rows] += kept
        self.passes[rows] += 1
        self.open = torch.from_numpy(rows[kept < until_end])
        return torch.from_numpy(kept)

    def completion(self, row: int, version: int, experts: NDArray[np.int16]) -> Completion:
        length = self.lengths[row]
        tokens = self.tokens[row, :length].tolist()
        finish: Finish = "length" if length == self.limits[row] else "paused"
        return Completion(
            tokens,
            self.log_probs[row, :length],
            "stop" if tokens[-1] in self.stops else finish,
            version,
            experts,
            int(self.passes[row]),
        )
