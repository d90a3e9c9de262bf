"""Packs as MXFP4 what QAT rounds, and proves that the file is the model that was trained."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint.write import copy_companions
from k3.envs.task import tasks_of
from k3.model import K3, CausalLM, Quantization
from k3.model.device import prepare
from k3.model.moe import PackedStack, StackedLinear
from k3.pipeline.graph import QuantizeSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import specimens
from k3.records.batch import Example, micro_batches

PROOF_PROBLEMS, PROOF_TOKENS = 8, 256
PROOF_TEXT = "A packed model must predict what it predicted before it was packed."
LOGIT_ERROR, WITH_MXFP8 = 0.01, 0.1
"""The most that a typical token's logits may differ, as a share of their norm.

Two kernels add in different orders. MXFP8 can turn such a last bit into one of its own steps, and a
router into another expert, so the largest difference proves nothing.
"""


def run(job: Job, settings: QuantizeSettings) -> Metrics:
    folder = job.parents["model"]
    model, chat = checkpoint.load_frozen(folder, prepare(job.compute)), load_renderer(folder)
    model.quantize(Quantization(weights=True, activations=model.precision.activations))
    checkpoint.save(model, job.out, packed=True)
    copy_companions(folder, job.out)
    chat.save(job.out)
    tasks = tasks_of(settings.tasks, job.compute.sandbox)
    problems = [problem for task in tasks for problem in task.distinct("dev", PROOF_PROBLEMS)]
    examples = specimens(chat, problems, Random(job.seed), job.compute.sandbox)
    return prove_packed(job.out, model, examples or [Example(chat.encode(PROOF_TEXT))])


@torch.no_grad()
def prove_packed(folder: Path, trained: CausalLM, examples: Sequence[Example]) -> Metrics:
    """The folder's weights equal the model's exactly, and its logits within rounding."""
    packed = checkpoint.load_frozen(folder, trained.device)
    for ours, theirs in zip_longest(_weights(packed), _weights(trained)):
        if not (ours and theirs and ours[0] == theirs[0] and torch.equal(ours[1], theirs[1])):
            raise RuntimeError(f"the packed model's {(ours or theirs)[0]} is not the trained one's")
    largest, errors = [], []
    for batch in micro_batches(examples, PROOF_TOKENS):
        rows = (m(batch.to(m.device)).hidden.split(PROOF_TOKENS) for m in (packed, trained))
        for x, y in zip(*rows, strict=True):
            logits = trained.lm_head(y)
            difference = packed.lm_head(x) - logits
            largest.append(difference.abs().max())
            errors.append(difference.norm(dim=1) / logits.norm(dim=1))
    error = float(torch.cat(errors).median())
    if not error <= (WITH_MXFP8 if trained.precision.activations else LOGIT_ERROR):
        raise RuntimeError(f"the packed model's logits are {error:.1%} from the trained model's")
    size = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    return {"logit_difference": float(torch.stack(largest).max()), "bytes": size}


def _weights(model: CausalLM) -> Iterator[tuple[str, Tensor]]:
    """As the model computes with them. Experts come one at a time, be they packed or not."""
    if not isinstance(model, K3):
        from k3.model.hf import TransformersLM  # Late, since `transformers` takes seconds.

        assert isinstance(model, TransformersLM)
        yield from model.plain_weights(rounded=True)
        return
    for name, module in model.named_modules():
        if isinstance(module, PackedStack):
            yield from ((name, module.unpack(slice(e, e + 1))[0]) for e in range(module.shape[0]))
        elif isinstance(module, StackedLinear):
            yield from ((name, expert) for expert in module.matrices())
        else:
            own = (*module.named_parameters(name, False), *module.named_buffers(name, False))
            yield from own
