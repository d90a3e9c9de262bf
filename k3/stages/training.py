"""What every training stage shares: opening its model, the resumable loop, and saving."""

import time
from collections.abc import Callable, Iterable
from random import Random

import numpy as np

from k3 import checkpoint
from k3.chat import ChatFormat
from k3.chat.pictures import patchify
from k3.config.model import LoRAConfig
from k3.envs import Problem
from k3.envs.demonstrations import demonstrate
from k3.model import K3
from k3.model.device import prepare
from k3.model.lora import add_lora, merge_lora
from k3.records.batch import Example
from k3.stages.job import Job, Metrics
from k3.train import Learner


def open_model(
    job: Job, role: str = "model", lora: LoRAConfig | None = None
) -> tuple[K3, ChatFormat]:
    folder, packed = job.parents[role], lora is not None and lora.quantize_base
    model = checkpoint.load(folder, prepare(job.compute), keep_packed=packed)
    if lora:
        add_lora(model, lora, job.seed)
    return model, ChatFormat.load(folder)


def save_model(job: Job, model: K3, chat: ChatFormat, *, packed: bool = False) -> None:
    merge_lora(model)
    checkpoint.save(model, job.out, packed=packed)
    chat.save(job.out)


def fit(job: Job, learner: Learner, steps: int, step: Callable[[int], Metrics]) -> Metrics:
    """Runs `step(0)` to `step(steps − 1)`, from the last checkpoint if there is one.

    A step's data and samples depend on its number alone, so a resumed run equals an unbroken one.
    Returns the last step's metrics; no checkpoint follows it, so it always runs.
    """
    first = learner.done
    if folder := job.checkpoints.latest():
        learner.restore(folder)
    metrics, saved = {}, time.monotonic()
    for index in range(learner.done - first, steps):
        metrics = step(index)
        job.report(index + 1, steps, metrics)
        if index + 1 < steps and time.monotonic() - saved >= job.compute.checkpoint_seconds:
            job.checkpoints.save(learner.save)
            saved = time.monotonic()
    return metrics


def demonstrations(chat: ChatFormat, problems: Iterable[Problem], rng: Random) -> list[Example]:
    """With loss on the assistant's tokens."""
    examples = []
    for problem in problems:
        shown = demonstrate(problem, rng)
        rendered = chat.render(shown.messages, tools=shown.tools, effort=shown.effort, prompt=False)
        weights = np.array(rendered.mask[1:], np.float32)
        examples.append(Example(rendered.tokens, weights, [patchify(p) for p in rendered.pictures]))
    return examples
