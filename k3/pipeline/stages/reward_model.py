"""Trains a reward model on preference pairs, from the SFT model."""

from pathlib import Path

from k3.config.rl import RewardModelConfig
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import Training, Validation, fit, open_model, save_model, validate
from k3.rl.preferences import Pairs, flat
from k3.rl.reward_model import BradleyTerry, to_score, unused_token, write_token
from k3.train import Learner


def run(job: Job, config: RewardModelConfig) -> Metrics:
    model, chat = open_model(job, lora=config.lora)
    pairs = Pairs.read(config, model, lambda record, side: to_score(chat, side, record.tools))
    if pairs.warning:
        job.warn(pairs.warning)
    token = unused_token(chat, flat([*pairs.train, *pairs.held_out]))
    # In a pipeline, only the last stage holds the head's weight.
    for head in model.lm_head.parameters():
        # Training has pushed this token's logit far down; a score starts at no preference.
        head.detach()[token] = 0
        head.requires_grad_(True)
    learner = Learner(model, config.optimizer, pairs.steps, job.compute)

    def step(index: int) -> Metrics:
        examples = flat(pairs.train[place] for place in pairs.drawn(index, job.seed))
        return learner.step(BradleyTerry(token, config.centring), examples)

    def save(folder: Path) -> None:
        save_model(job, model, chat, folder)
        if model.mesh.world.rank == 0:
            write_token(folder, token)

    validation = Validation(lambda: validate(learner, BradleyTerry(token, 0), flat(pairs.held_out)))
    metrics = fit(job, learner, Training(pairs.steps, step, save, config, validation))
    if pairs.held_out:
        metrics["held_out_accuracy"] = metrics["validation_accuracy"]
    return metrics | pairs.counts
