"""Trains a reward model on preference pairs, from the SFT model."""

import logging
from dataclasses import replace

from k3.chat import Renderer
from k3.config.rl import RewardModelConfig
from k3.data.read.conversations import Conversation, read_conversations
from k3.data.shards import shuffled
from k3.errors import UserError
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import fit, open_model, save_model
from k3.records.batch import Example
from k3.rl.reward_model import BradleyTerry, score_token, to_score
from k3.seeds import derive
from k3.train import Learner
from k3.train.passes import run_passes

Pair = tuple[Example, Example]
HELD_OUT_ONE_IN = 10


def run(job: Job, config: RewardModelConfig) -> Metrics:
    model, chat = open_model(job, lora=config.lora)
    train, held_out = _pairs(config, chat, sees=model.config.vision is not None)
    # In a pipeline, only the last stage holds the head's weight.
    for head in model.lm_head.parameters():
        # SFT has pushed this token's logit far down; a score starts at no preference.
        head.detach()[score_token(chat)] = 0
        head.requires_grad_(True)
    learner = Learner(model, config.optimizer, config.steps, job.compute)

    def step(index: int) -> Metrics:
        drawn = shuffled(len(train), index * config.batch_pairs, config.batch_pairs, job.seed)
        return learner.step(BradleyTerry(config.centring), [e for i in drawn for e in train[i]])

    metrics = fit(job, learner, config.steps, step)
    metrics |= {"pairs": len(train), "held_out_pairs": len(held_out)}
    if held_out:
        unseen = [e for pair in held_out for e in pair]
        with model.frozen():
            sums = run_passes(model, BradleyTerry(0), unseen, job.compute).sums
        metrics["held_out_accuracy"] = float(sums["accuracy"] / sums["count"])
    save_model(job, model, chat)
    return metrics


def _pairs(config: RewardModelConfig, chat: Renderer, sees: bool) -> tuple[list[Pair], list[Pair]]:
    """To train on, and held out. Pairs that share a prompt stay on one side."""
    train: list[Pair] = []
    held_out: list[Pair] = []
    records = read_conversations(config.pairs)
    for record in records:
        if not record.rejected:
            raise UserError(f"{record.place}: a preference pair needs `chosen` and `rejected`")
        chosen, rejected = (
            to_score(chat, side, record.tools) for side in (record.messages, record.rejected)
        )
        if (chosen.pictures or rejected.pictures) and not sees:
            raise UserError(f"{record.place}: it holds a picture, and model.vision is null")
        fits = max(len(chosen.tokens), len(rejected.tokens)) <= config.max_tokens
        if fits and (chosen.tokens != rejected.tokens or chosen.pictures):
            side = train if derive(_prompt(record)) % HELD_OUT_ONE_IN else held_out
            side.append((chosen, replace(rejected, joined=True)))
    usable = len(train) + len(held_out)
    reason = (
        f"are longer than judge.reward_model.max_tokens ({config.max_tokens}) or the same twice"
    )
    if not usable:
        raise UserError(f"{config.pairs}: all {len(records)} pairs {reason}")
    if usable < len(records):
        logging.getLogger(__name__).warning(
            "%s: left out %d pairs that %s", config.pairs, len(records) - usable, reason
        )
    return (train, held_out) if train else (held_out, [])


def _prompt(record: Conversation) -> str:
    return next((message.text for message in record.messages if message.role == "user"), "")
