"""Reinforcement learning of one specialist: one domain, at one effort."""

from k3.envs import Task
from k3.pipeline.graph import SpecialistSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.on_policy import train_on_policy
from k3.pipeline.stages.training import open_model
from k3.rl.budgets import read_budgets
from k3.rl.groups import Rewards
from k3.rl.judges import open_judge


def run(job: Job, settings: SpecialistSettings) -> Metrics:
    config, judge = settings.config, settings.judge
    model, chat = open_model(job, qat=bool(settings.qat), lora=config.lora)
    task = Task(settings.domain, settings.task)
    pool = read_budgets(job.parents["budgets"], task)
    opened = open_judge(judge, job.compute, job.parents.get("judge"))
    judging = (opened, judge) if opened and judge else None
    effort, budget = settings.effort, settings.budget
    groups = Rewards(task, effort, pool, budget, config.problems, config.samples, job.seed, judging)
    return train_on_policy(
        job, model, chat, groups, settings.steps, config.policy, config.rollouts, config.optimizer
    )
