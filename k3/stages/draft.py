"""Fine-tunes the MTP layer as an EAGLE-3 draft, on what the frozen target itself writes."""

from random import Random

from k3.config.recipe import DraftConfig
from k3.config.tasks import DOMAINS, EFFORTS, TasksConfig
from k3.data.shards import shuffled
from k3.envs.task import tasks_of
from k3.eval.exam import Examinee
from k3.model import K3
from k3.model.initialize import initialize
from k3.model.mtp import MTP
from k3.rl.rollout import Assignment
from k3.stages.job import Job, Metrics
from k3.stages.training import fit, save_model
from k3.train import Learner
from k3.train.acceptance import Acceptance


def run(job: Job, config: DraftConfig, tasks: TasksConfig) -> Metrics:
    target = Examinee.load(job.parents["model"], job.compute)
    model = target.model
    rng = Random(job.seed)
    assignments = [
        Assignment(task, problem, rng.choice(EFFORTS))
        for task in tasks_of(tasks)
        for problem in task.sample(-(-config.episodes // len(DOMAINS)), rng)
    ]
    played = target.player().play(assignments, job.seed)

    draft = model.mtp or _fresh_layer(model, job.seed)
    if draft.fuse is None:
        draft.add_fusion()
    model.requires_grad_(False)
    draft.requires_grad_(True)
    learner = Learner(model, config.optimizer, config.steps, job.compute)

    def step(index: int) -> Metrics:
        drawn = shuffled(
            len(played), index * config.batch_episodes, config.batch_episodes, job.seed
        )
        return learner.step(Acceptance(config.unroll), [played[i].example() for i in drawn])

    metrics = fit(job, learner, config.steps, step)
    save_model(job, model, target.chat, packed=True)
    return metrics


def _fresh_layer(model: K3, seed: int) -> MTP:
    model.config = model.config.model_copy(update={"mtp": True})
    with model.device:
        layer = model.mtp = MTP(model.config)
    initialize(layer, seed)
    model.quantize(model.precision)
    return layer
