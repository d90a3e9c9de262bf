"""What every training stage shares: opening its model, the resumable loop, and saving.

A stage that calls `fit` runs on all of the site's ranks, and each of them calls these together.
"""

import time
from collections.abc import Callable

from k3 import checkpoint
from k3.chat import ChatFormat
from k3.checkpoint.write import copy_companions
from k3.config.model import LoRAConfig, ModelConfig
from k3.model import K3
from k3.model.device import peak_memory
from k3.model.lora import merge_lora
from k3.model.packed import PackedStack
from k3.parallel.share import mesh_of
from k3.stages.job import Job, Metrics, Stopped
from k3.stages.resume import Resumable as Resumable
from k3.stages.resume import resume, save_checkpoint
from k3.train import Learner, opening


def new_model(job: Job, shape: ModelConfig) -> K3:
    return opening.fresh(shape, job.compute, job.seed)


def open_model(
    job: Job, *, qat: bool = False, lora: LoRAConfig | None = None
) -> tuple[K3, ChatFormat]:
    """This rank's share of the parent model, ready to train."""
    folder = job.parents["model"]
    chat = ChatFormat.load(folder)
    return opening.stored(folder, job.compute, job.seed, qat=qat, lora=lora), chat


def open_draft(job: Job) -> tuple[K3, ChatFormat]:
    """This rank's share of the parent model, in which only the draft trains."""
    folder = job.parents["model"]
    chat = ChatFormat.load(folder)
    return opening.drafting(folder, job.compute, job.seed), chat


def save_model(job: Job, model: K3, chat: ChatFormat, *, packed: bool = False) -> None:
    """Experts that are packed in memory stay packed. An imported licence stays with the weights."""
    merge_lora(model)
    world = mesh_of(model).world
    packed |= any(world.gather(any(isinstance(m, PackedStack) for m in model.modules())))
    checkpoint.save(model, job.out, packed=packed)
    if world.rank == 0:
        if "model" in job.parents:
            copy_companions(job.parents["model"], job.out)
        chat.save(job.out)


def fit(
    job: Job,
    learner: Learner,
    steps: int,
    step: Callable[[int], Metrics],
    extra: Resumable | None = None,
) -> Metrics:
    """Runs `step(0)` to `step(steps − 1)`, from the last sound checkpoint if there is one.

    A step's data and samples depend on its number alone, so a resumed run equals an unbroken one.
    Returns the fullest rank's peak memory, and the metrics of the last step, which always runs,
    since no checkpoint follows it.
    """
    first = resume(job, learner, extra)
    metrics, saved = {}, time.monotonic()
    for index in range(first, steps):
        metrics = step(index)
        job.report(index + 1, steps, metrics)
        wishes = (job.stopping(), time.monotonic() - saved >= job.compute.checkpoint_seconds)
        stopping, due = map(any, zip(*learner.mesh.world.gather(wishes), strict=True))
        if index + 1 < steps and (stopping or due):
            learner.check_weights()
            save_checkpoint(job, learner, extra, index + 1)
            if stopping:
                raise Stopped
            saved = time.monotonic()
    learner.check_weights()
    peaks = learner.mesh.world.gather(peak_memory(learner.model.device))
    return metrics | {"flops": learner.meter.flops, "peak_memory": max(peaks)}
