"""Fine-tunes the MTP layer as an EAGLE-3 draft, on what the frozen target itself writes."""

from functools import partial
from random import Random

from k3.data.shards import shuffled
from k3.envs.task import tasks_of
from k3.pipeline.graph import DraftSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import (
    Training,
    Validation,
    fit,
    open_draft,
    player_of,
    save_model,
    validate,
)
from k3.rl.rollout import Assignment
from k3.train import Learner
from k3.train.acceptance import Acceptance

VALIDATION_PROBLEMS = 8
"""Most of each domain."""


def run(job: Job, settings: DraftSettings) -> Metrics:
    config, tasks = settings.config, settings.tasks
    model, chat = open_draft(job)
    learner = Learner(model, config.optimizer, config.steps, job.compute)
    rng = Random(job.seed)
    assignments = [
        Assignment(task, problem, rng.choice(settings.efforts or (None,)))
        for task in tasks_of(tasks)
        for problem in task.sample(-(-config.episodes // len(tasks)), rng)
    ]
    dev = [
        Assignment(task, problem, rng.choice(settings.efforts or (None,)))
        for task in tasks_of(tasks)
        for problem in task.distinct("dev", min(VALIDATION_PROBLEMS, config.batch_episodes))
    ]
    with player_of(learner, chat) as player:
        played = player.play(assignments, job.seed)
        held_out = [trajectory.example() for trajectory in player.play(dev, job.seed)]

    def step(index: int) -> Metrics:
        drawn = shuffled(
            len(played), index * config.batch_episodes, config.batch_episodes, job.seed
        )
        return learner.step(Acceptance(config.unroll), [played[i].example() for i in drawn])

    save = partial(save_model, job, model, chat, packed=settings.packed)
    validation = Validation(lambda: validate(learner, Acceptance(config.unroll), held_out))
    return fit(job, learner, Training(config.steps, step, save, config, validation))
