"""A language model on held-out text: bits per byte, likelihoods, expert loads, AttnRes mixes."""

import lzma
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from k3.chat import TokenizerLike
from k3.config.evaluate import EvaluateConfig
from k3.data.corpus import CorpusEntry
from k3.data.read.documents import read_documents
from k3.errors import UserError
from k3.eval.evaluator import LoadedModel
from k3.eval.plan import BITS_PER_BYTE, TEXT_LOSS
from k3.eval.statistics import Sample, Values, ratio
from k3.model import K3
from k3.model.basic import Linear, RMSNorm
from k3.model.causal import CausalLM
from k3.model.device import autocast
from k3.model.layer import Depth, Layer
from k3.records.batch import Example, micro_batches
from k3.records.results import Finding, Mix
from k3.train.next_token import read

HEAD_TOKENS = 256
"""Rows of logits that are held at once."""
BATCH_TOKENS = 2048
PASSAGE = 1024
CHARACTERS_A_TOKEN = 4
UNSCORED = 4
"""A passage's first tokens. A chat model's BOS may open a turn, so that it expects a role next."""

Continuation = tuple[Sequence[int], Sequence[int]]
"""A context of at least one token, and its continuation."""


def windows(tokenizer: TokenizerLike, text: str, context: int) -> list[Example]:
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
    def of(cls, loaded: LoadedModel, documents: Sequence[CorpusEntry], context: int) -> "Readings":
        model, tokenizer = loaded.model, loaded.chat.tokenizer
        bits, tokens, loads = [], 0, torch.zeros(())
        for document in documents:
            reading = read(model, windows(tokenizer, document.text, context), loaded.compute)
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
    own = {
        "xz": ratio("pretrain", "bits per byte of xz -9", xz, sizes),
        "less_xz": ratio("pretrain", "bits per byte, less xz's", readings.bits - xz, sizes),
    }
    if (loads := readings.loads).numel():
        busiest, n = float((loads.amax(1) / loads.mean(1)).max()), readings.tokens
        own["dead_experts"] = Finding("pretrain", "dead experts", int((loads == 0).sum()), n)
        own["busiest_expert"] = Finding("pretrain", "busiest expert / mean load", busiest, n)
    keyed = (replace(finding, key=f"pretrain/{key}") for key, finding in own.items())
    return [*(sample.finding("pretrain") for sample in readings.samples()), *keyed]


def passages(documents: Sequence[str], size: int, total: int) -> list[str]:
    """About `total` characters from all over the documents, the same ones for every model."""
    parts = [d[start : start + size] for d in documents for start in range(0, len(d), size)]
    count = min(len(parts), math.ceil(total / size))
    return [parts[index * len(parts) // count] for index in range(count)]


def ordinary_text(config: EvaluateConfig) -> list[str]:
    if config.text:
        documents = [document.text for document in read_documents(config.text)]
    else:
        # Code, grammar and tables are indented or ruled; what is left is prose.
        paragraphs = (p for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
        prose = dict.fromkeys(p for p in paragraphs if p[:1].isalpha() and p.endswith("."))
        documents = ["\n\n".join(" ".join(paragraph.split()) for paragraph in prose)]
    if found := passages(documents, PASSAGE, CHARACTERS_A_TOKEN * config.text_tokens):
        return found
    raise UserError(f"evaluate.text: {config.text} holds no text")


def text_examples(loaded: LoadedModel, texts: Sequence[str]) -> list[Example]:
    tokenizer = loaded.chat.tokenizer
    rows = ([tokenizer.bos, *ids] for ids in tokenizer.encode_batch(texts))
    return [Example(row[: loaded.model.context]) for row in rows]


def text_loss(loaded: LoadedModel, texts: Sequence[str]) -> Sample:
    rows = [list(example.tokens) for example in text_examples(loaded, texts)]
    cuts = [min(UNSCORED, (len(row) + 1) // 2) for row in rows]
    pairs = [(row[:cut], row[cut:]) for row, cut in zip(rows, cuts, strict=True)]
    nats = [-value for value, _ in likelihoods(loaded, pairs)]
    tokens = np.array([len(rest) for _, rest in pairs], float)
    return Sample(TEXT_LOSS, "loss on ordinary text, nats a token", np.array(nats), tokens)


def likelihoods(loaded: LoadedModel, pairs: Sequence[Continuation]) -> list[tuple[float, bool]]:
    """Each continuation's log-probability, and whether greedy decoding would write it."""
    model, compute, found = loaded.model, loaded.compute, []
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


def depth_weights(model: CausalLM, examples: Sequence[Example]) -> tuple[Mix, ...]:
    """What each sublayer reads through AttnRes, softmax(w · RMSNorm(source)), as a mean."""
    if not isinstance(model, K3) or model.config.block_size is None:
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
