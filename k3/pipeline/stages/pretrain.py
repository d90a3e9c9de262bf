"""One context phase of pretraining. All four share one cosine and one optimiser."""

from functools import partial
from pathlib import Path

from k3.chat import ChatFormat
from k3.chat.images import patchify, read_image
from k3.config.inputs import resolve
from k3.config.supervised import PretrainSettings
from k3.data.mix import DataMixture, WindowReader
from k3.data.shards import CAPTIONS, IMAGES, TokenShard, shuffled
from k3.model.balance import QuantileBalancer, SignBalancer
from k3.pipeline.graph import PhaseSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import (
    Training,
    Validation,
    fit,
    new_model,
    open_model,
    save_model,
    validate,
)
from k3.records.batch import Example
from k3.train import Learner, Objective
from k3.train.next_token import NextToken, WithBalanceLoss

DRILL_CONTEXT = 128
"""Facts do not depend on each other, so longer windows would only cost more."""


def run(job: Job, settings: PhaseSettings) -> Metrics:
    config, phase = settings.config, settings.phase
    pack, context, steps = job.parents["pack"], phase.context, phase.steps
    if "model" in job.parents:
        model, chat = open_model(job)
    else:
        model, chat = new_model(job, settings.shape), ChatFormat.load(pack)
    assert isinstance(chat, ChatFormat)
    objective, balancer = _method(config)
    learner = Learner(model, config.optimizer, settings.total_steps, job.compute, balancer)
    if "model" in job.parents:
        learner.load_optimizer(job.parents["model"])

    text = DataMixture(pack, chat.tokenizer, phase, job.name)
    mix: list[tuple[WindowReader, int]] = [(text.windows, config.batch_tokens // context)]
    if short := min(DRILL_CONTEXT, context, phase.drill_tokens):
        mix.append(
            (partial(TokenShard(pack, "drills").windows, short), phase.drill_tokens // short)
        )
    images = TokenShard(pack, IMAGES)
    captions = TokenShard(pack, CAPTIONS) if config.batch_pictures else None
    dev = TokenShard(pack, "dev").windows(
        context, 0, max(1, config.validation_tokens // context), 0
    )

    def step(index: int) -> Metrics:
        examples = [
            Example(window)
            for windows, count in mix
            for window in windows(index * count, count, job.seed)
        ]
        if captions:
            count = config.batch_pictures
            for i in shuffled(len(captions), index * count, count, job.seed):
                image = read_image(images.document(i).tobytes())
                examples.append(Example(captions.document(i), pictures=[patchify(image)]))
        return learner.step(objective, examples)

    def save(folder: Path) -> None:
        save_model(job, model, chat, folder)
        learner.save_optimizer(folder)

    validation = Validation(lambda: validate(learner, NextToken(), [Example(w) for w in dev]))
    return fit(job, learner, Training(steps, step, save, config, validation))


def _method(config: PretrainSettings) -> tuple[Objective, QuantileBalancer | SignBalancer | None]:
    objective: Objective = NextToken(config.mtp_weight)
    if config.objective:
        objective = resolve(config.objective, "pretrain.objective")
    if config.balance == "loss":
        return WithBalanceLoss(objective, config.balance_rate), None
    if config.balance == "sign":
        return objective, SignBalancer(config.balance_rate)
    return objective, QuantileBalancer(config.balance_smoothing)
