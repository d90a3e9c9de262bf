"""What every training stage shares: opening its model, the resumable loop, and saving."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from k3 import checkpoint
from k3.chat import ChatFormat
from k3.checkpoint.write import copy_companions
from k3.config.model import LoRAConfig
from k3.model import K3, Quantization
from k3.model.device import prepare
from k3.model.lora import add_lora, merge_lora
from k3.model.packed import PackedStack
from k3.stages.job import Job, Metrics
from k3.train import Learner

NEXT_STEP = "next-step.txt"


def open_model(
    job: Job, *, qat: bool = False, lora: LoRAConfig | None = None
) -> tuple[K3, ChatFormat]:
    """The parent model, ready to train. One that was trained with QAT keeps it."""
    folder, packed = job.parents["model"], lora is not None and lora.quantize_base
    chat = ChatFormat.load(folder)
    model = checkpoint.load(folder, prepare(job.compute), keep_packed=packed)
    if lora:
        add_lora(model, lora, job.seed)
    if qat:
        model.quantize(Quantization(weights=True, activations=True))
    return model, chat


def save_model(job: Job, model: K3, chat: ChatFormat, *, packed: bool = False) -> None:
    """Experts that are packed in memory stay packed. An imported licence stays with the weights."""
    merge_lora(model)
    packed |= any(isinstance(module, PackedStack) for module in model.modules())
    checkpoint.save(model, job.out, packed=packed)
    if "model" in job.parents:
        copy_companions(job.parents["model"], job.out)
    chat.save(job.out)


class Resumable(Protocol):
    """State besides the learner's. Each rank saves files of its own names, and restores from all."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


def fit(
    job: Job,
    learner: Learner,
    steps: int,
    step: Callable[[int], Metrics],
    extra: Resumable | None = None,
) -> Metrics:
    """Runs `step(0)` to `step(steps − 1)`, from the last checkpoint if there is one.

    A step's data and samples depend on its number alone, so a resumed run equals an unbroken one.
    Returns the last step's metrics; no checkpoint follows it, so it always runs.
    """
    first = 0
    if folder := job.checkpoints.latest():
        learner.restore(folder)
        if extra:
            extra.restore(folder)
        first = int((folder / NEXT_STEP).read_text())

    def save(next_step: int, folder: Path) -> None:
        learner.save(folder)
        if extra:
            extra.save(folder)
        (folder / NEXT_STEP).write_text(str(next_step))

    metrics, saved = {}, time.monotonic()
    for index in range(first, steps):
        metrics = step(index)
        job.report(index + 1, steps, metrics)
        if index + 1 < steps and time.monotonic() - saved >= job.compute.checkpoint_seconds:
            job.checkpoints.save(partial(save, index + 1))
            saved = time.monotonic()
    return metrics
