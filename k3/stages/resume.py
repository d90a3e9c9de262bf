"""A training stage's checkpoints: every rank writes a part, and one commit makes them count."""

import logging
import tempfile
import uuid
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from k3.checkpoint import state
from k3.stages.job import Corrupt, Job, Saved
from k3.train import Learner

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
