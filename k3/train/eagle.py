"""Distils a frozen `transformers` model into a fresh EAGLE-3 draft.

The target costs many times what the draft does, so it reads each sequence once, as it writes it:
its taps and its likeliest tokens are kept on the host for every epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3.config.compute import Compute
from k3.config.recipe import DraftConfig
from k3.kernels.attention import attention
from k3.model.basic import positions
from k3.model.cache import Ints
from k3.model.causal import CausalLM
from k3.model.device import autocast
from k3.model.eagle import Eagle, EagleShape, stack_outputs
from k3.model.hf import TransformersLM
from k3.model.layer import Signals
from k3.records.batch import Batch, Example, micro_batches, offsets
from k3.train.learner import Loss

TOP_K, HEAD_CHUNK = 64, 256
KEPT_BYTES = 2**31
"""Of the target's outputs. Sequences beyond this are read again whenever they are drawn."""
DECAY = 0.8
"""A guess counts only if those before it stand, so each weighs this share of the one before."""


@dataclass(frozen=True)
class TargetOutputs:
    """For one sequence. The distributions start at its first token that has a weight."""

    taps: Tensor
    """[tokens, 3, hidden_size], in bf16."""
    top_ids: Tensor
    top_probs: Tensor

    @property
    def nbytes(self) -> int:
        return self.taps.nbytes + self.top_ids.nbytes + self.top_probs.nbytes


class DraftDistillation:
    """Cross-entropy to the target, with the draft unrolled on its own outputs as in EAGLE-3."""

    def __init__(self, model: TransformersLM, compute: Compute, config: DraftConfig) -> None:
        self.model, self.compute, self.config = model, compute, config
        self._kept: dict[bytes, TargetOutputs] = {}
        self._recorded: dict[bytes, Tensor] = {}
        self._bytes = 0
        self._mass = torch.zeros(model.vocab_size, device=model.device)

    def record(self, tokens: Ints, outputs: Tensor) -> None:
        """An engine's `Recorder`. What was not recorded is read when it is first drawn."""
        if self._bytes < KEPT_BYTES and (name := tokens.tobytes()) not in self._recorded:
            self._recorded[name] = outputs
            self._bytes += outputs.nbytes

    def add_draft(self, examples: Sequence[Example], seed: int) -> Eagle:
        """Freezes the target, and gives it a draft for the tokens that it favours on `examples`.

        All ranks call this together, and each reads its share.
        """
        model, world = self.model.requires_grad_(False), self.model.mesh.world
        # In order, so that neighbours share their prompts.
        own = sorted((examples[i] for i in world.share(len(examples))), key=lambda e: [*e.tokens])
        with model.frozen(), autocast(self.compute):
            for batch in micro_batches(own, min(self.compute.micro_batch_tokens, 2048)):
                if self._recorded or self._bytes < KEPT_BYTES:
                    self._outputs(batch.to(model.device))
        self._bytes -= sum(outputs.nbytes for outputs in self._recorded.values())
        self._recorded.clear()
        world.wait()
        # A reply may copy any token of its prompt.
        seen = torch.tensor([token for e in own for token in e.tokens], dtype=torch.int64)
        mass = world.sum(self._mass + seen.bincount(minlength=model.vocab_size).to(model.device))
        ids = mass.topk(min(self.config.vocabulary, model.vocab_size)).indices.sort().values
        shape = EagleShape(
            model.hidden_size, model.vocab_size, len(ids), model.tap_layers, model.context or 2**17
        )
        model.draft = draft = Eagle(shape)
        embeddings, head = model.embed_tokens(ids), model.lm_head.projection.weight[ids]
        draft.initialize(ids.cpu(), embeddings.float().cpu(), head.float().cpu(), seed)
        return draft.to(model.device)

    def __call__(self, model: CausalLM, batch: Batch) -> Loss:
        draft, outputs = self.model.draft, self._outputs(batch)
        assert draft is not None
        device, layer, temperature = model.device, draft.midlayer, self.config.temperature
        taps, top_ids, top_probs = (
            torch.cat([getattr(o, name) for o in outputs]).to(device)
            for name in ("taps", "top_ids", "top_probs")
        )
        indices = torch.full((model.vocab_size,), -1, device=device)
        indices[draft.token_ids] = torch.arange(len(draft.token_ids), device=device)
        wanted = indices[top_ids]
        wanted, top_probs = wanted.clamp(min=0), top_probs * (wanted >= 0)

        # The draft guesses only within replies, so of a prompt it computes only keys and values.
        cu_tails = offsets([len(o.top_ids) for o in outputs])
        asking = positions(cu_tails, batch.cu_seqlens[1:] - cu_tails.diff()).to(device)
        tails = Batch(batch.targets[asking], cu_tails, weights=batch.weights[asking])
        places = positions(batch.cu_seqlens, 0).to(device)
        features = draft.features((taps[:, 0], taps[:, 1], taps[:, 2]))
        q, k, v = layer.qkv(features, model.embed_tokens(batch.targets), places, asking)
        features, places = features.index_select(0, asking), places[asking]

        own: list[tuple[Tensor, Tensor]] = []
        losses, accepted, counts = [], [], []
        for step in range(self.config.unroll):
            if step:
                embeddings = model.embed_tokens(tails.ahead(tails.tokens, step))
                q, key, value = layer.qkv(features, embeddings, places + step)
                own.append((key, value))
            # A query sees the first step's keys up to its place, and its own line's later ones.
            o, lse, _ = attention(q, k, v, cu_tails, batch.cu_seqlens)
            shares = torch.stack([lse, *((q * key).sum(-1) for key, _ in own)]).softmax(0)
            o = (shares[..., None] * torch.stack([o, *(value for _, value in own)])).sum(0)
            features = layer.finish(features, o)

            weights = tails.ahead(tails.weights, step + 1) * DECAY**step
            used = weights.nonzero()[:, 0]
            logits = draft.lm_head(draft.norm(features.index_select(0, used))).float()
            log_q = (logits / temperature).log_softmax(-1).gather(1, wanted[used + step + 1])
            p = top_probs[used + step + 1]
            losses.append(-(p * log_q).sum(1) @ weights[used])
            accepted.append(p.minimum(log_q.detach().exp()).sum(1) @ weights[used])
            counts.append(weights.sum())
        total, count, acceptance = (torch.stack(x).sum() for x in (losses, counts, accepted))
        return Loss(total, count, Signals(), {"acceptance": acceptance})

    @torch.no_grad()
    def _outputs(self, batch: Batch) -> list[TargetOutputs]:
        lengths = batch.cu_seqlens.diff().tolist()
        sequences = batch.tokens.cpu().split(lengths)
        firsts = [int((weights != 0).int().argmax()) for weights in batch.weights.split(lengths)]
        names = [
            f"{i}:".encode() + s.numpy().tobytes() for i, s in zip(firsts, sequences, strict=True)
        ]
        found = {name: self._kept[name] for name in names if name in self._kept}
        if new := {name: index for index, name in enumerate(names) if name not in found}:
            outputs = self._read([sequences[index] for index in new.values()])
            tails = [own[firsts[i] :, 3] for own, i in zip(outputs, new.values(), strict=True)]
            tops = (x.split(list(map(len, tails))) for x in self._likeliest(torch.cat(tails)))
            for name, own, ids, probs in zip(new, outputs, *tops, strict=True):
                found[name] = TargetOutputs(own[:, :3].clone(), ids, probs)
                if self._bytes < KEPT_BYTES:
                    self._kept[name] = found[name]
                    self._bytes += found[name].nbytes
        return [found[name] for name in names]

    def _read(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        """As `record` takes them."""
        names = [sequence.numpy().tobytes() for sequence in sequences]
        found = {name: self._recorded.pop(name) for name in names if name in self._recorded}
        self._bytes -= sum(outputs.nbytes for outputs in found.values())
        if unread := {n: s for n, s in zip(names, sequences, strict=True) if n not in found}:
            sizes = list(map(len, unread.values()))
            batch = Batch(torch.cat(list(unread.values())), offsets(sizes))
            outputs = self.model(batch.to(self.model.device))
            found |= zip(unread, stack_outputs(outputs).cpu().split(sizes), strict=True)
        return [found[name] for name in names]

    def _likeliest(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        ids, probs = [], []
        for chunk in hidden.split(HEAD_CHUNK):
            logits = self.model.lm_head(chunk.to(self._mass)).float()
            self._mass += logits.softmax(-1).sum(0)
            top = logits.topk(min(TOP_K, self.model.vocab_size))
            ids.append(top.indices.int().cpu())
            probs.append((top.values / self.config.temperature).softmax(-1).cpu())
        return torch.cat(ids), torch.cat(probs)
