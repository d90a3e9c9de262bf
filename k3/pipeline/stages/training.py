"""What every training stage shares: loading its model, the resumable loop, and saving.

A stage that calls `fit` runs on all of the site's ranks, and each of them calls these together.
"""

import logging
import tempfile
import time
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from k3 import checkpoint
from k3.chat import Renderer, load_renderer
from k3.checkpoint import state
from k3.checkpoint.write import copy_companions
from k3.config.model import LoRAConfig, ModelConfig
from k3.eval.evaluator import LoadedModel, Local
from k3.model import K3
from k3.model.device import peak_memory
from k3.model.lora import merge_lora
from k3.model.moe import PackedStack
from k3.model.parallel.shard import mesh_of
from k3.pipeline.job import Corrupt, Job, Metrics, Saved, Stopped
from k3.train import Learner
from k3.train import loading as opening

# A training stage's checkpoints: every rank writes a part, and one commit makes them count.

NEXT_STEP, FLOPS = "next-step.txt", "flops.txt"


class Resumable(Protocol):
    """State besides the learner's. A rank saves files of its own names, and restores from all."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


def save_checkpoint(job: Job, learner: Learner, extra: Resumable | None, next_step: int) -> None:
    world = learner.mesh.world

    def write(folder: Path) -> None:
        learner.save(folder)
        if extra:
            extra.save(folder)
        if world.rank == 0:
            (folder / NEXT_STEP).write_text(str(next_step))
            (folder / FLOPS).write_text(str(learner.meter.flops))

    name = world.first(f"checkpoint-{next_step}-{uuid.uuid4().hex[:8]}")
    files = world.gather(job.checkpoints.put(name, write))
    if world.rank == 0:
        job.checkpoints.commit(name, dict(ChainMap(*files)))
    world.wait()


def resume(job: Job, learner: Learner, extra: Resumable | None) -> int:
    """The step to go on with. Nothing is restored until every rank has verified its files."""
    world = learner.mesh.world
    for saved in world.first(job.checkpoints.saved() if world.rank == 0 else []):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            faults = [fault for fault in world.gather(_fetch(job, learner, saved, folder)) if fault]
            if not faults:
                learner.restore(folder)
                learner.meter.flops = float((folder / FLOPS).read_text())
                if extra:
                    extra.restore(folder)
                return int((folder / NEXT_STEP).read_text())
        if world.rank == 0:
            logging.getLogger(__name__).warning(
                "%s: a checkpoint is corrupt, so the stage goes on from before it: %s",
                job.name,
                faults[0],
            )
            job.checkpoints.drop(saved)
    return 0


def _fetch(job: Job, learner: Learner, saved: Saved, folder: Path) -> str | None:
    """Links into the folder what this rank needs. Returns what is wrong with it, if anything."""

    def link(files: Iterable[str]) -> None:
        for file in files:
            (folder / file).symlink_to(job.checkpoints.fetch(saved, file).resolve())

    try:
        link(file for file in saved.files if not state.is_shard(file))
        link(learner.files(folder))
    except Corrupt as fault:
        return str(fault)
    return None


# What every training stage shares: opening its model, the resumable loop, and saving.


def new_model(job: Job, shape: ModelConfig) -> K3:
    return opening.fresh(shape, job.compute, job.seed)


def open_model(
    job: Job, *, qat: bool = False, lora: LoRAConfig | None = None
) -> tuple[K3, Renderer]:
    """This rank's share of the parent model, ready to train."""
    folder = job.parents["model"]
    chat = load_renderer(folder)
    return opening.stored(folder, job.compute, job.seed, qat=qat, lora=lora), chat


def open_draft(job: Job) -> tuple[K3, Renderer]:
    """This rank's share of the parent model, in which only the draft trains."""
    folder = job.parents["model"]
    chat = load_renderer(folder)
    return opening.drafting(folder, job.compute, job.seed), chat


def save_model(job: Job, model: K3, chat: Renderer, *, packed: bool = False) -> None:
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


# Episodes under the model that a stage trains, shared out among its ranks.


@contextmanager
def player_of(learner: Learner, chat: Renderer) -> Iterator[Local]:
    """For the weights as they are now. All ranks call this, and the player's `play`, together."""
    with LoadedModel(learner.replica(), chat, learner.compute).playing() as alone:
        yield replace(alone, ranks=learner.mesh.world)
