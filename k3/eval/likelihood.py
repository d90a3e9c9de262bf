"""How likely a model finds one run of tokens after another."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from k3.eval.exam import Examinee
from k3.model.device import autocast
from k3.records.batch import Example, micro_batches

HEAD_TOKENS = 1024

Pair = tuple[Sequence[int], Sequence[int]]
"""A context of at least one token, and its continuation."""


def likelihoods(examinee: Examinee, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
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
