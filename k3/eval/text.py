"""A language model on held-out documents: bits per byte, and its experts' loads."""

import lzma
import math
from collections.abc import Sequence

import numpy as np
import torch

from k3.chat import Tokenizer
from k3.config.compute import Compute
from k3.eval.intervals import aim, ratio
from k3.model import K3
from k3.records.batch import Example
from k3.records.finding import Finding
from k3.train.validation import read

BUSIEST = 1.5


def text_findings(
    model: K3, tokenizer: Tokenizer, documents: Sequence[str], context: int, compute: Compute
) -> list[Finding]:
    """Each document is read alone, its end included, in windows that share no context."""
    readings = []
    for ids in tokenizer.encode_batch(documents):
        tokens = [tokenizer.bos, *ids, tokenizer.eos]
        starts = range(0, len(tokens) - 1, context)
        readings.append(
            read(model, [Example(tokens[s : s + context + 1]) for s in starts], compute)
        )
    raw = [document.encode() for document in documents]
    sizes = [len(data) for data in raw]
    ours = np.array([reading.nats for reading in readings]) / math.log(2)
    xz = np.array([8 * len(lzma.compress(data, preset=9)) for data in raw])
    findings = [
        ratio("pretrain", "bits per byte", ours, sizes),
        ratio("pretrain", "bits per byte of xz -9", xz, sizes),
        aim(ratio("pretrain", "bits per byte, less xz's", ours - xz, sizes), "<", 0),
    ]
    loads = torch.stack([reading.loads for reading in readings]).sum(0)
    if loads.numel():
        n = int(sum(reading.tokens for reading in readings))
        busiest = float((loads.amax(1) / loads.mean(1)).max())
        findings += [
            aim(Finding("pretrain", "dead experts", int((loads == 0).sum()), n), "<=", 0),
            aim(Finding("pretrain", "busiest expert / mean load", busiest, n), "<=", BUSIEST),
        ]
    return findings
