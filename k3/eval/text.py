"""A language model on held-out text: bits per byte, likelihoods, expert loads, AttnRes mixes."""

import lzma
import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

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
from k3.records.batch import Batch, Example, micro_batches
from k3.records.results import Finding, Mix
from k3.train.next_token import cross_entropy

HEAD_TOKENS = 256
"""Rows of logits that are held at once."""
BATCH_TOKENS = 2048
DOCUMENTS_A_RESULT = 8
"""So many are read as one item of work, since K3's loads are too many numbers to keep for each."""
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
        texts, size = [document.text for document in documents], DOCUMENTS_A_RESULT
        items = [(context, texts[start : start + size]) for start in range(0, len(texts), size)]

        def work(places: Sequence[int]) -> Generator[dict[int, Any], None, None]:
            return ({place: _read(loaded, *items[place])} for place in places)

        with loaded.model.frozen(), autocast(loaded.compute):
            found = loaded.cache.map(loaded.ranks, items, work)
        bits = np.array([nats for own in found for nats in own["nats"]]) / math.log(2)
        loads = sum((torch.tensor(own["loads"]) for own in found), torch.zeros(()))
        return cls(documents, bits, sum(own["tokens"] for own in found), loads)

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


def _read(loaded: LoadedModel, context: int, texts: Sequence[str]) -> dict[str, Any]:
    model, nats, tokens = loaded.model, [0.0] * len(texts), 0
    loads: dict[object, Tensor] = {}
    for index, text in enumerate(texts):
        examples = windows(loaded.chat.tokenizer, text, context)
        for packed in micro_batches(examples, loaded.compute.micro_batch_tokens):
            output = model(batch := packed.to(model.device))
            nats[index] += float(cross_entropy(model, output.hidden, batch.targets, batch.weights))
            tokens += len(batch.tokens)
            for router, routing in output.signals.routings.items():
                loads[router] = routing.loads + loads.get(router, 0)
    return {"nats": nats, "tokens": tokens, "loads": [own.tolist() for own in loads.values()]}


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
    model, compute = loaded.model, loaded.compute
    weights = np.array([0, 1], np.float32)
    scored = [(list(given), list(rest)) for given, rest in pairs if len(rest)]

    def work(places: Sequence[int]) -> Generator[dict[int, Any], None, None]:
        examples = [
            Example(given + rest, np.repeat(weights, [len(given) - 1, len(rest)]))
            for given, rest in (scored[place] for place in places)
        ]
        remaining = iter(places)
        for batch in micro_batches(examples, compute.micro_batch_tokens):
            yield {next(remaining): own for own in _likelihoods(model, batch.to(model.device))}

    with model.frozen(), autocast(compute):
        found = map(tuple, loaded.cache.map(loaded.ranks, scored, work))
    return [next(found) if len(rest) else (0.0, True) for _, rest in pairs]


def _likelihoods(model: CausalLM, batch: Batch) -> list[tuple[float, bool]]:
    hidden = model(batch).hidden
    log_probs, missed = torch.zeros(2, len(hidden), dtype=torch.float64)
    for rows in batch.weights.nonzero()[:, 0].split(HEAD_TOKENS):
        logits, wanted = model.lm_head(hidden[rows]).float(), batch.targets[rows]
        chosen = logits.log_softmax(1).gather(1, wanted[:, None])[:, 0]
        log_probs[rows.cpu()] = chosen.double().cpu()
        missed[rows.cpu()] = (logits.argmax(1) != wanted).double().cpu()
    return [
        (float(log_probs[first:end].sum()), not missed[first:end].any())
        for first, end in pairwise(batch.cu_seqlens.tolist())
    ]


def own_batches(model: CausalLM, examples: Sequence[Example], tokens: int) -> list[Batch]:
    """This rank's share of the batches that one process would run, and so round alike."""
    batches = micro_batches(examples, tokens)
    return [batches[index].to(model.device) for index in model.mesh.world.share(len(batches))]


def depth_weights(model: CausalLM, examples: Sequence[Example]) -> tuple[Mix, ...]:
    """What each sublayer reads through AttnRes, softmax(w · RMSNorm(source)), as a mean."""
    if not isinstance(model, K3) or model.config.block_size is None:
        return ()
    with model.frozen():
        own = [_mixes(model, batch) for batch in own_batches(model, examples, BATCH_TOKENS)]
        batches = [mixes for share in model.mesh.world.gather(own) for mixes in share]
    return tuple(
        Mix(reader, tuple(np.concatenate([mixes[reader] for mixes in batches]).mean(0).tolist()))
        for reader in (batches[0] if batches else ())
    )


def _mixes(model: K3, batch: Batch) -> dict[str, Values]:
    """By reader. Hooks take them, since a sharded layer has its weights only while it runs."""
    found: dict[str, Values] = {}
    depths: list[Depth] = []

    def attended(number: int, layer: Layer, _: object, __: object, output: Any) -> None:
        before, y = depths[-1], output if isinstance(output, Tensor) else output[0]
        between = Depth(before.blocks, before.running + y)
        if layer.starts_block:
            between = Depth((*before.blocks, before.running), y)
        norm, proj = layer.self_attention_res_norm, layer.self_attention_res_proj
        found[f"{number} attention"] = _weights(before, norm, proj)
        found[f"{number} MLP"] = _weights(between, layer.mlp_res_norm, layer.mlp_res_proj)

    def finished(*_: object) -> None:
        found["head"] = _weights(depths[-1], model.output_attn_res_norm, model.output_attn_res_proj)

    def reached(depth: Depth) -> None:
        depths[:] = [depth]

    with ExitStack() as stack:
        for number, layer in enumerate(model.layers, 1):
            assert isinstance(layer, Layer)
            for hook in (
                layer.register_forward_pre_hook(lambda _, inputs: reached(inputs[0])),
                layer.self_attn.register_forward_hook(partial(attended, number, layer)),
                layer.register_forward_hook(lambda _, __, output: reached(output[0])),
            ):
                stack.enter_context(hook)
        stack.enter_context(model.norm.register_forward_hook(finished))
        model(batch)
    return found


def _weights(depth: Depth, norm: RMSNorm | None, proj: Linear | None) -> Values:
    """[tokens, sources]. The fused kernel never holds them."""
    assert norm is not None and proj is not None
    sources = torch.stack([source.float() for source in (*depth.blocks, depth.running)], 1)
    scale = torch.rsqrt(sources.square().mean(-1) + norm.eps)
    logits = (sources * (norm.weight * proj.weight[0])).sum(-1) * scale
    return logits.softmax(-1).double().cpu().numpy()
