"""What packing the experts changes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from k3.config.compute import Compute
from k3.eval.intervals import aim, ratio
from k3.eval.keys import QUANTIZATION_LOSS
from k3.infer.scoring import score
from k3.model import K3, Quantization
from k3.records.batch import Example, micro_batches
from k3.records.finding import Finding

LOGIT_TOKENS = 1024


def largest_logit_difference(a: K3, b: K3, examples: Sequence[Example]) -> float:
    largest = []
    with a.frozen(), b.frozen():
        for batch in micro_batches(examples, LOGIT_TOKENS):
            ours, theirs = (m.lm_head(m(batch.to(m.device)).hidden) for m in (a, b))
            largest.append(float((ours - theirs).abs().max()))
    return float(np.max(largest))


def quantization_findings(
    packed: K3, unpacked: K3, examples: Sequence[Example], compute: Compute
) -> list[Finding]:
    """`unpacked` holds the master weights; full precision is those with no rounding at all."""
    trained = unpacked.precision
    difference = largest_logit_difference(packed, unpacked, examples)
    unpacked.quantize(Quantization())
    with packed.frozen(), unpacked.frozen():
        rounded, full = (
            np.array([-scores.sum() for scores in score(model, compute, examples, 1.0)])
            for model in (packed, unpacked)
        )
    unpacked.quantize(trained)
    tokens = [len(e.tokens) - 1 if e.weights is None else e.weights.sum() for e in examples]
    against = "the QAT model" if trained.weights else "a model that had no QAT"
    change = Finding("quantize", f"largest logit change from {against}", difference, len(examples))
    lost = ratio("quantize", "that loss, less full precision's", rounded - full, tokens)
    return [
        aim(change, "<=", 0) if trained.weights else change,
        ratio("quantize", "loss on demonstrations, nats a token", rounded, tokens),
        replace(lost, key=QUANTIZATION_LOSS),
    ]
