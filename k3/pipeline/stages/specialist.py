"""Reinforcement learning of one specialist: one domain, at one effort if the recipe has efforts."""

from collections.abc import Sequence
from statistics import median

from k3.envs import Task
from k3.envs.task import build
from k3.pipeline.graph import SpecialistSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.on_policy import train_on_policy
from k3.pipeline.stages.training import open_model
from k3.records.batch import Trajectory
from k3.rl.budgets import Budgeted, budgeted_rewards, over_budget, read_budgets
from k3.rl.groups import Rewards
from k3.rl.judges import open_judge
from k3.rl.rollout import Assignment


def run(job: Job, settings: SpecialistSettings) -> Metrics:
    config, effort, budget = settings.config, settings.effort, settings.budget
    task = Task(settings.domain, settings.task, job.compute.sandbox)
    pool = _pool(job, task)
    held_out = task.distinct("dev", count) if (count := config.validation_problems) else []
    model, chat = open_model(job, qat=settings.qat, lora=config.lora)
    judge = open_judge(settings.judge, job.compute, job.parents.get("judge"))
    sampler = Rewards(
        task,
        effort,
        pool,
        budget,
        config.problems,
        config.samples,
        job.seed,
        (judge, settings.judge) if judge and settings.judge else None,
        config.policy,
    )

    def rewards(played: Sequence[Trajectory]) -> list[float]:
        """A held-out problem has no base budget of its own, and takes the pool's median."""
        if not (budget and pool):
            return []
        over = over_budget([t.spent for t in played], median(b.base for b in pool), budget)
        return budgeted_rewards([t.reward for t in played], over.tolist())

    dev = [Assignment(task, problem, effort) for problem in held_out]
    return train_on_policy(job, model, chat, sampler, settings.steps, config, dev, judge, rewards)


def _pool(job: Job, task: Task) -> list[Budgeted] | None:
    """A file of prompts is read in epochs. Environments are drawn from without end."""
    if "budgets" in job.parents:
        return read_budgets(job.parents["budgets"], task)
    if not task.config.prompts:
        return None
    env = build(task.sources[0])
    return [Budgeted(task.problem(0, own)) for own in env.listed() if env.split(own) == "train"]
