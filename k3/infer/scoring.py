"""Log-probabilities of given tokens, computed as the trainer computes them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from k3.config.compute import Compute
from k3.kernels.head import head_log_probs
from k3.model import K3
from k3.model.device import autocast
from k3.records.batch import Example, micro_batches


def score(
    model: K3, compute: Compute, examples: Sequence[Example], temperature: float
) -> list[NDArray[np.float32]]:
    scores = []
    with torch.no_grad(), autocast(compute):
        for packed in micro_batches(examples, compute.micro_batch_tokens):
            batch = packed.to(model.device)
            used, values = batch.weights != 0, torch.zeros_like(batch.weights)
            values[used] = head_log_probs(
                model(batch).hidden[used], model.lm_head.weight, batch.targets[used], temperature
            )
            scores += np.split(values.cpu().numpy(), batch.cu_seqlens[1:-1].numpy())
    return scores
