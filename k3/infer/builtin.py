"""The built-in engine: continuous batching, chunked prefill, a prefix cache and speculation."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from k3.checkpoint import stream
from k3.config.compute import Compute
from k3.infer.engine import Completion, Engine, Finish, Request, Sampling, Weights, require_idle
from k3.infer.graphs import DecodeGraphs, capturable
from k3.infer.sampler import Sampler, Written
from k3.infer.scheduler import Chain, OpenRequest, Prompt, PromptLimits, Scheduler
from k3.infer.speculate import Pace, Speculator
from k3.infer.target import Target, hidden_states
from k3.model.cache import Ints
from k3.model.causal import CausalLM
from k3.model.device import autocast
from k3.records.batch import Batch, Example, Images, micro_batches

Recorder = Callable[[Ints, Tensor], None]
"""Takes the tokens that a finished request has read, and the model's `stack_outputs` for them."""


def score(
    model: CausalLM, compute: Compute, examples: Sequence[Example], temperature: float
) -> list[NDArray[np.float32]]:
    """Log-probabilities of given tokens, computed as the trainer computes them."""
    scores = []
    with torch.no_grad(), autocast(compute):
        for packed in micro_batches(examples, compute.micro_batch_tokens):
            batch = packed.to(model.device)
            used, values = batch.weights != 0, torch.zeros_like(batch.weights)
            hidden = hidden_states(model, batch, compute.micro_batch_tokens)[used]
            values[used] = model.head_log_probs(hidden, batch.targets[used], temperature)
            scores += np.split(values.cpu().numpy(), batch.cu_seqlens[1:-1].numpy())
    return scores


def copy_weights(model: CausalLM, weights: Weights) -> None:
    """A trainer that samples from its own model passes that model or its state: nothing moves."""
    if weights is model:
        return
    if not isinstance(weights, Mapping):
        stream.load(model, stream.tensors(weights) if isinstance(weights, CausalLM) else weights)
        return
    own = model.state_dict()
    if own.keys() != weights.keys() or any(
        tensor.data_ptr() != weights[name].data_ptr() for name, tensor in own.items()
    ):
        model.load_state_dict(weights)


class BuiltinEngine(Engine):
    def __init__(
        self,
        model: CausalLM,
        compute: Compute,
        draft_tokens: int = 0,
        *,
        serving: bool = False,
        record: Recorder | None = None,
    ) -> None:
        """With `draft_tokens`, the model's draft proposes that many for each pass.

        `serving` favours latency over throughput, as the site's `engine.serve` says.
        """
        self.model, self.compute, self.draft_tokens = model, compute, draft_tokens
        self.serving, self.version, self._record = serving, 0, record
        self._jobs: dict[int, OpenRequest] = {}
        self._tickets = count()
        self._frozen, self._hold = False, ExitStack()
        weakref.finalize(self, self._hold.close)
        self._limits = PromptLimits.of(model)
        self._target = Target(model, drafting=draft_tokens > 0, recording=bool(record))
        captures = compute.engine.cuda_graphs and capturable(model)
        self._graphs = DecodeGraphs(model, self._target.decode) if captures else None
        self._empty()

    def _empty(self) -> None:
        target, rows = self._target, self.batch_size
        target.cache = target.new_cache()
        self._scheduler = Scheduler(target.cache, self.compute, self.serving, target.token_bytes)
        self._sampler = Sampler(rows)
        # Read back as an input, a sampled placeholder would claim an image that is not there.
        self._written = Written(rows, self._limits.placeholder)
        self._pace = Pace.of(target) if self.serving else None
        self._speculator = Speculator(
            self._target, self._sampler, self._written, self.draft_tokens, self._pace
        )

    @property
    def batch_size(self) -> int:
        return self.compute.max_sequences

    @property
    def pressure(self) -> float:
        return self._scheduler.claimed / self._scheduler.room

    def load_weights(self, weights: Weights) -> None:
        require_idle(self._jobs)
        self._thaw()
        self._scheduler.prefixes.clear()
        copy_weights(self.model, weights)
        self.version += 1

    def sleep(self) -> None:
        """Frees the caches. The weights stay, since they are the caller's own."""
        require_idle(self._jobs)
        self._thaw()
        self._empty()

    def wake(self) -> None:
        """The caches grow back as they are used. A server's weights are laid out at once."""
        if self.serving:
            with self._standing_still(), torch.no_grad():
                if compiled := self._target.compiled:
                    compiled.write_programs()

    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        with self._standing_still():
            return score(self.model, self.compute, examples, temperature)

    def submit(self, request: Request, sampling: Sampling) -> int:
        prompt = Prompt.of(request, self._limits, self._scheduler.capacity)
        chain = Chain(prompt.ids(), self.compute.engine.block_tokens)
        seed = sampling.seed if request.seed is None else request.seed
        ticket = next(self._tickets)
        job = self._jobs[ticket] = OpenRequest(ticket, prompt, chain, sampling, seed)
        self._scheduler.add(job)
        return ticket

    def step(self) -> dict[int, Completion]:
        if not self._jobs:
            return {}
        scheduler, written = self._scheduler, self._written
        with self._standing_still(), torch.inference_mode(), self._precision():
            rows = active = written.open.nonzero()[0]
            ready, chunks = scheduler.admit(), scheduler.chunks()
            if self._worth_drafting(len(rows)):
                self._speculator.step(rows)
                rows = rows[:0]
            if chunks or len(rows):
                self._read(rows, chunks)
            if chunks:
                ready += scheduler.advance(chunks)
            if ready:
                started = self._start(ready)
                rows, active = np.append(rows, started), np.append(active, started)
            if len(rows):
                positions = self._target.cache.lengths.numpy()[rows]
                logits = self._target.next_logits(rows)
                written.extend(rows, self._sampler.draw(logits, rows, positions))
            done = [scheduler.running[row] for row in active[~written.open[active]].tolist()]
            return self._finish(done) if done else {}

    def peek(self, ticket: int, start: int = 0) -> Completion:
        return self._completion(self._jobs[ticket], "paused", None, start)

    def pause(self, tickets: Sequence[int]) -> list[Completion]:
        jobs = [self._jobs[ticket] for ticket in tickets]
        if not jobs:
            return []
        with self._standing_still():
            experts = self._experts([job for job in jobs if self._writing(job)])
            paused = [self._completion(j, "paused", experts.get(j)) for j in jobs]
            self._close(jobs)
        return paused

    @contextmanager
    def _standing_still(self) -> Iterator[None]:
        """Holds the model frozen for as long as a request is open.

        Only a server holds it longer, or each request would lay the weights out again.
        """
        if not self._frozen:
            with torch.no_grad():
                self._hold.enter_context(self._target.held(self.compute, self.serving))
            self._frozen = True
        try:
            yield
        finally:
            if not self._jobs and not self.serving:
                self._thaw()

    def _precision(self) -> AbstractContextManager[object]:
        """A compiled pass has its own, and entering autocast would be a good part of its time."""
        return nullcontext() if self._target.compiled else autocast(self.compute)

    def _thaw(self) -> None:
        if self._graphs:
            self._graphs.clear()
        self._hold.close()
        self._frozen = False

    def _worth_drafting(self, rows: int) -> bool:
        if not (self.draft_tokens and rows):
            return False
        most = self.compute.engine.serve.draft_sequences
        return self._pace is None or (rows <= most and not self._pace.paused())

    def _read(self, rows: Ints, chunks: dict[OpenRequest, int]) -> None:
        """One pass over the last token of each of `rows`, and over the chunks of prompts."""
        tokens, bounds, images = self._written.last(rows), np.arange(len(rows) + 1), None
        if self._graphs and not chunks and self._graphs.decode(self._target.cache, rows, tokens):
            return
        if chunks:
            parts = [job.prompt.tokens[job.read : end] for job, end in chunks.items()]
            tokens = np.concatenate([tokens, *parts])
            bounds = np.append(bounds, len(rows) + np.cumsum([len(part) for part in parts]))
            rows = np.append(rows, [job.row for job in chunks])
            images = Images.pack(
                [p for job, end in chunks.items() for p in job.prompt.images_in(job.read, end)]
            )
        batch = Batch(torch.from_numpy(tokens), torch.from_numpy(bounds), images)
        hidden = self._target.read(rows, batch)
        for (job, end), first in zip(chunks.items(), bounds[-len(chunks) - 1 :], strict=False):
            if job.sampling.score_prompt:
                self._score_prompt(job, hidden[first:], job.prompt.tokens[job.read + 1 : end + 1])

    def _score_prompt(self, job: OpenRequest, hidden: Tensor, targets: Ints) -> None:
        if not len(targets):
            return
        log_probs = self._target.logits(hidden[: len(targets)]).log_softmax(1)
        own = torch.from_numpy(targets[:, None]).to(log_probs.device)
        ids = torch.cat([log_probs.topk(job.sampling.alternatives).indices, own], 1)
        pairs = zip(ids.tolist(), log_probs.gather(1, ids).tolist(), strict=True)
        job.prompt_scores += [dict(zip(*pair, strict=True)) for pair in pairs]

    def _start(self, jobs: Sequence[OpenRequest]) -> Ints:
        for job in jobs:
            self._sampler.assign(job.row, job.sampling, job.seed)
            self._written.start(job.row, job.prompt.max_tokens, job.sampling.stop_ids)
        return np.array([job.row for job in jobs])

    def _finish(self, jobs: Sequence[OpenRequest]) -> dict[int, Completion]:
        """The end of a turn is where the next one will want a state."""
        written, done = self._written, {}
        experts = self._experts(jobs)
        for job in jobs:
            finish: Finish = "stop" if written.stopped(job.row) else "length"
            done[job.ticket] = self._completion(job, finish, experts.get(job))
            job.chain.extend(written.tokens[job.row, : written.lengths[job.row] - 1].tobytes())
        if self._record:
            outputs = self._target.history("outputs", np.array([job.row for job in jobs]))
            for job, own in zip(jobs, outputs, strict=True):
                self._record(np.frombuffer(job.chain.ids, np.int64), own)
        self._scheduler.prefixes.save({job.row: job.chain for job in jobs})
        self._close(jobs)
        return done

    def _close(self, jobs: Sequence[OpenRequest]) -> None:
        rows = np.array([job.row for job in jobs if job.row >= 0], np.int64)
        self._written.open[rows] = False
        self._target.cache.release(rows)
        self._speculator.release(rows)
        self._scheduler.remove(jobs)
        for job in jobs:
            del self._jobs[job.ticket]
            self._sampler.steerers.pop(job.row, None)

    def _writing(self, job: OpenRequest) -> bool:
        return job.row >= 0 and not job.marks

    def _experts(self, jobs: Sequence[OpenRequest]) -> dict[OpenRequest, NDArray[np.int16]]:
        if not jobs or "experts" not in self._target.cache.histories:
            return {}
        experts = self._target.history("experts", np.array([job.row for job in jobs]))
        return {job: own.numpy() for job, own in zip(jobs, experts, strict=True)}

    def _completion(
        self, job: OpenRequest, finish: Finish, experts: NDArray[np.int16] | None, start: int = 0
    ) -> Completion:
        written, writing = self._written, self._writing(job)
        span = (job.row, slice(start, written.lengths[job.row] if writing else 0))
        return Completion(
            written.tokens[span].tolist(),
            written.log_probs[span].copy(),
            finish,
            self.version,
            experts,
            int(written.passes[job.row]) if writing else 0,
            written.entropies[span].copy(),
            job.cached if job.row >= 0 else 0,
            written.alternatives[job.row][start:] if writing else [],
            [] if start else job.prompt_scores,
        )
