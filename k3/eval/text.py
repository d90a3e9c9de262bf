"""A language model on held-out documents: bits per byte, and its experts' loads."""

import lzma
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3.chat import Tokenizer
from k3.data.corpus import Entry
from k3.eval.exam import Examinee
from k3.eval.intervals import Values, aim, ratio
from k3.eval.keys import BITS_PER_BYTE
from k3.eval.sample import Sample
from k3.records.batch import Example
from k3.records.finding import Finding
from k3.train.validation import read

BUSIEST = 1.5


def windows(tokenizer: Tokenizer, text: str, context: int) -> list[Example]:
    """A document with its end, in parts that share no context."""
    tokens = [tokenizer.bos, *tokenizer.encode(text), tokenizer.eos]
    return [Example(tokens[s : s + context + 1]) for s in range(0, len(tokens) - 1, context)]


@dataclass(frozen=True)
class Readings:
    documents: Sequence[Entry]
    bits: Values
    tokens: int
    loads: Tensor
    """[MoE layers, experts]"""

    @classmethod
    def of(cls, examinee: Examinee, documents: Sequence[Entry], context: int) -> "Readings":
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
