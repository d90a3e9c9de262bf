"""Packs as MXFP4 what QAT rounds, and proves that the file is the model that was trained."""

import os
import shutil
import uuid
from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint.write import copy_companions
from k3.config.compute import Compute
from k3.envs.task import tasks_of
from k3.eval.text import own_batches
from k3.kernels.mx import round_mxfp4
from k3.model import K3, CausalLM, Quantization
from k3.model.moe import PackedStack, StackedLinear
from k3.model.mx import unpack_mxfp4
from k3.model.parallel.fsdp import local
from k3.pipeline.graph import QuantizeSettings
from k3.pipeline.job import Job, Metrics, Saved
from k3.pipeline.stages.demonstrations import specimens
from k3.records.batch import Example
from k3.records.storage import files_in
from k3.train import loading

PROOF_PROBLEMS, PROOF_TOKENS = 8, 256
PROOF_TEXT = "A packed model must predict what it predicted before it was packed."
LOGIT_ERROR, WITH_MXFP8 = 0.01, 0.1
"""The most that a typical token's logits may differ, as a share of their norm.

Two kernels add in different orders. MXFP8 can turn such a last bit into one of its own steps, and a
router into another expert, so the largest difference proves nothing.
"""


def run(job: Job, settings: QuantizeSettings) -> Metrics:
    folder = job.parents["model"]
    model, chat = loading.frozen(folder, _exact(job.compute)), load_renderer(folder)
    model.quantize(Quantization(weights=True, activations=model.precision.activations))
    checkpoint.save(model, job.out, packed=True)
    if model.mesh.world.rank == 0:
        copy_companions(folder, job.out)
        chat.save(job.out)
    tasks = tasks_of(settings.tasks, job.compute.sandbox)
    problems = [problem for task in tasks for problem in task.distinct("dev", PROOF_PROBLEMS)]
    examples = specimens(chat, problems, Random(job.seed), job.compute.sandbox)
    return prove_saved(job, job.out, model, examples or [Example(chat.encode(PROOF_TEXT))])


def _exact(compute: Compute) -> Compute:
    return compute.model_copy(update={"precision": "fp32"})


def prove_saved(job: Job, folder: Path, trained: CausalLM, examples: Sequence[Example]) -> Metrics:
    """`prove_packed`, where each rank has saved its part of the model into a folder of its own."""
    world, files = trained.mesh.world, files_in(folder)
    sizes = world.gather({n: p.stat().st_size for n, p in files if p.suffix == ".safetensors"})
    if world.size > 1:
        # Only in the store do the ranks' files meet.
        def link(part: Path) -> None:
            shutil.copytree(folder, part, copy_function=os.link, dirs_exist_ok=True)

        name = world.first(f"packed-{uuid.uuid4().hex[:8]}")
        saved = Saved(name, dict(ChainMap(*world.gather(job.checkpoints.put(name, link)))))
        folder = job.checkpoints.fetch_all(saved, lazily=job.compute.parallel.nodes > 1)
    metrics = prove_packed(folder, trained, examples, job.compute)
    return metrics | {"bytes": sum(ChainMap(*sizes).values())}


@torch.no_grad()
def prove_packed(
    folder: Path, trained: CausalLM, examples: Sequence[Example], compute: Compute
) -> Metrics:
    """The folder's weights equal the model's exactly, and its logits within rounding."""
    packed = loading.frozen(folder, _exact(compute))
    for ours, theirs in zip_longest(_weights(packed), _weights(trained)):
        if not (ours and theirs and ours[0] == theirs[0] and torch.equal(ours[1], theirs[1])):
            raise RuntimeError(f"the packed model's {(ours or theirs)[0]} is not the trained one's")
    own = []
    for batch in own_batches(trained, examples, PROOF_TOKENS):
        rows = (m(batch).hidden.split(PROOF_TOKENS) for m in (packed, trained))
        for x, y in zip(*rows, strict=True):
            logits = trained.lm_head(y)
            difference = packed.lm_head(x) - logits
            relative = difference.norm(dim=1) / logits.norm(dim=1)
            own.append((float(difference.abs().max()), relative.tolist()))
    largest, errors = zip(*chain(*trained.mesh.world.gather(own)), strict=True)
    error = float(torch.tensor(list(chain(*errors))).median())
    if not error <= (WITH_MXFP8 if trained.precision.activations else LOGIT_ERROR):
        raise RuntimeError(f"the packed model's logits are {error:.1%} from the trained model's")
    return {"logit_difference": float(torch.tensor(largest).max())}


def _weights(model: CausalLM) -> Iterator[tuple[str, Tensor]]:
    """As the model computes with them. Of a K3 this rank's shard, and an expert at a time."""
    if not isinstance(model, K3):
        from k3.model.hf import TransformersLM  # Late, since `transformers` takes seconds.

        assert isinstance(model, TransformersLM)
        yield from model.plain_weights(rounded=True)
        return
    for name, module in model.named_modules():
        if isinstance(module, PackedStack):
            experts = zip(local(module.weight_packed), local(module.weight_scale), strict=True)
            yield from ((name, unpack_mxfp4(*expert)) for expert in experts)
        elif isinstance(module, StackedLinear):
            yield from (
                (name, round_mxfp4(e) if module.rounds else e) for e in local(module.weight)
            )
        else:
            own = (*module.named_parameters(name, False), *module.named_buffers(name, False))
            yield from ((path, local(tensor)) for path, tensor in own)
