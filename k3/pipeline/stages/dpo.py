"""Direct preference optimisation."""

from dataclasses import replace
from functools import partial
from itertools import chain

from k3.infer.builtin import BuiltinEngine
from k3.pipeline.graph import DPOSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import (
    Training,
    Validation,
    fit,
    open_model,
    open_replay,
    save_model,
    validate,
)
from k3.rl.preferences import DPO, Pair, Pairs, flat, replies
from k3.train import Learner

SCORED_PAIRS = 32
"""At a time, between two reports of progress."""


def run(job: Job, settings: DPOSettings) -> Metrics:
    config = settings.config
    model, chat = open_model(job, qat=settings.qat, lora=config.lora)
    pairs = Pairs.read(config, model, partial(replies, chat))
    if pairs.warning:
        job.warn(pairs.warning)
    replay = open_replay(job, model, chat, config.replay)
    learner = Learner(model, config.optimizer, pairs.steps, job.compute)
    # The model is its own reference until the first step, or until a checkpoint is restored.
    drawn = sorted(
        {place for index in range(pairs.steps) for place in pairs.drawn(index, job.seed)}
    )
    scored = _with_reference(
        job, learner, [*(pairs.train[place] for place in drawn), *pairs.held_out]
    )
    train, held_out = dict(zip(drawn, scored, strict=False)), flat(scored[len(drawn) :])

    def step(index: int) -> Metrics:
        examples = flat(train[place] for place in pairs.drawn(index, job.seed))
        auxiliary = replay.term(index) if replay else None
        return learner.step(DPO(config), examples, share_prefixes=True, auxiliary=auxiliary)

    save = partial(save_model, job, model, chat)
    validation = Validation(lambda: validate(learner, DPO(config), held_out))
    return fit(job, learner, Training(pairs.steps, step, save, config, validation)) | pairs.counts


def _with_reference(job: Job, learner: Learner, pairs: list[Pair]) -> list[Pair]:
    """With their log-probabilities under the model as it is now. Each rank scores a share."""
    world, engine = learner.mesh.world, BuiltinEngine(learner.replica(), job.compute)
    own, scores = [pairs[place] for place in world.share(len(pairs))], []
    for first in range(0, len(own), SCORED_PAIRS):
        job.report(first, len(own), {})
        scores += engine.score(flat(own[first : first + SCORED_PAIRS]))
    every = zip(flat(pairs), chain(*world.gather(scores)), strict=True)
    examples = [replace(example, reference_log_probs=score) for example, score in every]
    return list(zip(examples[::2], examples[1::2], strict=True))
