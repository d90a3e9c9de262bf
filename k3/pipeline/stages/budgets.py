"""Fixes the pool of training problems, and measures each one's base budget."""

from statistics import fmean

from k3.chat import load_renderer
from k3.checkpoint import load_frozen
from k3.envs.task import tasks_of
from k3.infer.site import open_engine
from k3.model.device import prepare
from k3.pipeline.graph import BudgetsSettings
from k3.pipeline.job import Job, Metrics
from k3.rl.budgets import measure_budgets, write_budgets
from k3.rl.rollout import Player


def run(job: Job, settings: BudgetsSettings) -> Metrics:
    config, folder = settings.config, job.parents["model"]
    tasks = tasks_of(settings.tasks, job.compute.sandbox)
    engine = open_engine(load_frozen(folder, prepare(job.compute)), job.compute)
    player, pools = Player(engine, load_renderer(folder), job.compute.sandbox), {}
    for task in tasks:
        problems = task.distinct("train", config.problems, job.seed)
        pool = measure_budgets(player, task, problems, config, job.seed, settings.effort)
        pools[task.domain] = pool
        job.report(len(pools), len(tasks), {})
    engine.sleep()
    write_budgets(job.out, pools, settings.tasks)
    return {f"budget_{domain}": fmean(b.base for b in pool) for domain, pool in pools.items()}
