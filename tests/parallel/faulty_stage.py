"""A training stage that meets a fault once."""

import os
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import on_ranks
import torch

from k3 import checkpoint
from k3.pipeline.job import Job
from k3.pipeline.ranks import launched, run_on_ranks
from k3.pipeline.stages.training import Training, fit
from k3.records.storage import Storage
from k3.records.store import WorkFolder

TRAINING = on_ranks.Training()


@dataclass(frozen=True)
class Fault:
    kind: str = "none"
    step: int = 2
    always: bool = False


@dataclass
class Diary:
    """State besides the learner's, and the place where a save can be cut short."""

    rank: int
    before_saving: object
    steps: int = 0

    def save(self, folder):
        self.before_saving()
        (folder / f"diary-{self.rank}.txt").write_text(str(self.steps))

    def restore(self, folder):
        (self.steps,) = {int(path.read_text()) for path in folder.glob("diary-*.txt")}


def run(job, settings):
    fault, marker = settings["fault"], settings["marker"]
    learner = TRAINING.learner(job.parents["model"], job.compute)
    world = learner.mesh.world

    def strikes(kind):
        due = fault.kind == kind and learner.done == fault.step + 1 and world.rank == world.size - 1
        if due and (fault.always or not marker.exists()):
            marker.touch()
            return True
        return False

    def die(kind):
        if strikes(kind):
            os.kill(os.getpid(), signal.SIGKILL)

    def in_mid_step(module, inputs, output):
        die("kill-in-step")
        if strikes("bug"):
            raise ZeroDivisionError("a bug")
        return output * torch.nan if strikes("nan") else None

    learner.model.norm.register_forward_hook(in_mid_step)
    diary = Diary(world.rank, lambda: die("kill-in-save"))

    def step(index):
        diary.steps += 1
        metrics = TRAINING.step(learner, index)
        if strikes("spoilt-expert"):
            learner.model.layers[-1].block_sparse_moe.experts.w1.weight.data[0] = torch.nan
        return metrics

    save = partial(checkpoint.save, learner.model)
    metrics = fit(job, learner, Training(TRAINING.steps, step, save, extra=diary))
    job.attach("note.txt", f"from rank {world.rank}")
    return metrics | {"steps": diary.steps}


def job_at(folder: Path, parent: Path, site) -> Job:
    work = WorkFolder(Storage(str(folder)), "key")
    site = site.model_copy(update={"checkpoint_seconds": 1e-9})
    return Job("faulty", 0, {"model": parent}, work.out, site, work, lambda *_: None)


def as_under_torchrun(attach):
    """The first rank runs the stage, and nothing else does."""
    rank, job = torch.distributed.get_rank(), attach()
    os.environ.update(RANK=str(rank), WORLD_SIZE="4")

    def lead():
        job.checkpoints.begin()
        return run_on_ranks(job, __name__, {"fault": Fault(), "marker": None}, attach)

    try:
        return launched(job.compute, lead)
    finally:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
