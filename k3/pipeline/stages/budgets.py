"""Fixes the pool of training problems, and measures each one's base budget."""

from statistics import fmean

from k3.envs.task import tasks_of
from k3.eval.evaluator import LoadedModel
from k3.pipeline.graph import BudgetsSettings
from k3.pipeline.job import Job, Metrics
from k3.rl.budgets import measure_budgets, write_budgets


def run(job: Job, settings: BudgetsSettings) -> Metrics:
    config, tasks = settings.config, settings.tasks
    pools = {}
    with LoadedModel.load(job.parents["model"], job.compute).playing() as player:
        for task in tasks_of(tasks):
            problems = task.distinct("train", config.problems, job.seed)
            pools[task.domain] = measure_budgets(player, task, problems, config, job.seed)
            job.report(len(pools), len(tasks), {})
    write_budgets(job.out, pools, tasks)
    return {f"budget_{domain}": fmean(b.base for b in pool) for domain, pool in pools.items()}
