"""A language model on held-out text: bits per byte, likelihoods, expert loads, AttnRes mixes."""

import lzma
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from k3.chat import Tokenizer
from k3.data.corpus import CorpusEntry
from k3.eval.evaluator import LoadedModel
from k3.eval.keys import BITS_PER_BYTE
from k3.eval.statistics import Sample, Values, aim, ratio
from k3.model import K3
from k3.model.basic import Linear, RMSNorm
from k3.model.device import autocast
from k3.model.layer import Depth, Layer
from k3.records.batch import Example, micro_batches
from k3.records.results import Finding, Mix
from k3.train.next_token import read

# A language model on held-out documents: bits per byte, and its experts' loads.

BUSIEST = 1.5


def windows(tokenizer: Tokenizer, text: str, context: int) -> list[Example]:
    """A document with its end, in parts that share no context."""
    tokens = [tokenizer.bos, *tokenizer.encode(text), tokenizer.eos]
    return [Example(tokens[s : s + context + 1]) for s in range(0, len(tokens) - 1, context)]


@dataclass(frozen=True)
class Readings:
    documents: Sequence[CorpusEntry]
    bits: Values
    tokens: int
    loads: Tensor
    """[MoE layers, experts]"""

    @classmethod
    def of(
        cls, examinee: LoadedModel, documents: Sequence[CorpusEntry], context: int
    ) -> "Readings":
        model, tokenizer = examinee.model, examinee.chat.tokenizer
        bits, tokens, loads = [], 0, torch.zeros(())
        for document in documents:
            reading = read(model, windows(tokenizer, document.text, context), examinee.compute)
            bits.append(reading.nats / math.log(2))
            tokens, loads = tokens + int(reading.tokens), loads + reading.loads
        return cls(documents, np.array(bits), tokens, loads)

    @property
    def sizes(self) -> Values:
        return np.array([len(document.text.encode()) for document in self.documents], float)

    def samples(self) -> list[Sample]:
        domains, sizes = np.array([document.domain for document in self.documents]), self.sizes
        samples = [Sample(BITS_PER_BYTE, "bits per byte", self.bits, sizes)]
        if (domains != "general").any():
            for domain in np.unique(domains).tolist():
                key, own = f"{BITS_PER_BYTE}/{domain}", domains == domain
                samples.append(Sample(key, f"bits per byte, {domain}", self.bits[own], sizes[own]))
        return samples


def pretraining_findings(readings: Readings) -> list[Finding]:
    texts, sizes = (document.text.encode() for document in readings.documents), readings.sizes
    xz = np.array([8 * len(lzma.compress(text, preset=9)) for text in texts])
    findings = [
        *(sample.finding("pretrain") for sample in readings.samples()),
        ratio("pretrain", "bits per byte of xz -9", xz, sizes),
        aim(ratio("pretrain", "bits per byte, less xz's", readings.bits - xz, sizes), "<", 0),
    ]
    if (loads := readings.loads).numel():
        busiest, n = float((loads.amax(1) / loads.mean(1)).max()), readings.tokens
        findings += [
            aim(Finding("pretrain", "dead experts", int((loads == 0).sum()), n), "<=", 0),
            aim(Finding("pretrain", "busiest expert / mean load", busiest, n), "<=", BUSIEST),
        ]
    return findings


# How likely a model finds one run of tokens after another.

HEAD_TOKENS = 1024

Pair = tuple[Sequence[int], Sequence[int]]
"""A context of at least one token, and its continuation."""


def likelihoods(examinee: LoadedModel, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
    """Each continuation's log-probability, and whether greedy decoding would write it."""
    model, compute, found = examinee.model, examinee.compute, []
    examples = [
        Example(
            [*given, *rest], np.repeat(np.array([0, 1], np.float32), [len(given) - 1, len(rest)])
        )
        for given, rest in pairs
        if len(rest)
    ]
    with model.frozen(), autocast(compute):
        for packed in micro_batches(examples, compute.micro_batch_tokens):
            batch = packed.to(model.device)
            hidden = model(batch).hidden
            log_probs, missed = torch.zeros(2, len(hidden), dtype=torch.float64)
            for rows in batch.weights.nonzero()[:, 0].split(HEAD_TOKENS):
                logits, wanted = model.lm_head(hidden[rows]).float(), batch.targets[rows]
                chosen = logits.log_softmax(1).gather(1, wanted[:, None])[:, 0]
                log_probs[rows.cpu()] = chosen.double().cpu()
                missed[rows.cpu()] = (logits.argmax(1) != wanted).double().cpu()
            for first, end in pairwise(batch.cu_seqlens.tolist()):
                found.append((float(log_probs[first:end].sum()), not missed[first:end].any()))
    scored = iter(found)
    return [next(scored) if len(rest) else (0.0, True) for _, rest in pairs]


# What each sublayer reads through AttnRes: softmax over sources of w · RMSNorm(source).

BATCH_TOKENS = 2048


def depth_weights(model: K3, examples: Sequence[Example]) -> tuple[Mix, ...]:
    """The means over the examples' tokens; nothing for a model without AttnRes."""
    if model.config.block_size is None:
        return ()
    weights: dict[str, list[Tensor]] = defaultdict(list)
    attended: list[Tensor] = []

    def keep(_: object, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
        attended.append(output if isinstance(output, Tensor) else output[0])

    layers = [layer for layer in model.layers if isinstance(layer, Layer)]
    with model.frozen(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.self_attn.register_forward_hook(keep))
        for batch in (batch.to(model.device) for batch in micro_batches(examples, BATCH_TOKENS)):
            passage = model.start(batch)
            for index, layer in enumerate(layers):
                before = passage.depth
                passage = model.advance(passage, range(index, index + 1), batch)
                running = attended.pop() + (0 if layer.starts_block else before.running)
                between = Depth(passage.depth.blocks, running)
                weights[f"{index + 1} attention"].append(
                    _weights(before, layer.self_attention_res_norm, layer.self_attention_res_proj)
                )
                weights[f"{index + 1} MLP"].append(
                    _weights(between, layer.mlp_res_norm, layer.mlp_res_proj)
                )
            weights["head"].append(
                _weights(passage.depth, model.output_attn_res_norm, model.output_attn_res_proj)
            )
    return tuple(Mix(name, tuple(torch.cat(w).mean(0).tolist())) for name, w in weights.items())


def _weights(depth: Depth, norm: RMSNorm | None, proj: Linear | None) -> Tensor:
    """[tokens, sources]. The fused kernel never holds them."""
    assert norm is not None and proj is not None
    sources = torch.stack([source.float() for source in (*depth.blocks, depth.running)], 1)
    scale = torch.rsqrt(sources.square().mean(-1) + norm.eps)
    return ((sources * (norm.weight * proj.weight[0])).sum(-1) * scale).softmax(-1)
