"""Fixes the pool of training problems, and measures each one's base budget."""

from statistics import fmean

from k3.envs.task import tasks_of
from k3.eval.evaluator import LoadedModel
from k3.infer.results import ResultCache
from k3.model.parallel.mesh import Mesh
from k3.pipeline.graph import BudgetsSettings
from k3.pipeline.job import Job, Metrics
from k3.rl.budgets import measure_budgets, write_budgets

SAVE_SECONDS = 30.0


def run(job: Job, settings: BudgetsSettings) -> Metrics:
    config, pools = settings.config, {}
    tasks = tasks_of(settings.tasks, job.compute.sandbox)
    loaded = LoadedModel.load(
        job.parents["model"], job.compute, cache=result_cache(job), master=False
    )
    with loaded.playing() as player:
        for task in tasks:
            problems = task.distinct("train", config.problems, job.seed)
            pool = measure_budgets(player, task, problems, config, job.seed, settings.effort)
            pools[task.domain] = pool
            job.report(len(pools), len(tasks), {})
    write_budgets(job.out, pools, settings.tasks)
    return {f"budget_{domain}": fmean(b.base for b in pool) for domain, pool in pools.items()}


def result_cache(job: Job) -> ResultCache:
    """Results are small and only ever added to, so they are saved more often than checkpoints."""
    seconds = min(SAVE_SECONDS, job.compute.checkpoint_seconds or SAVE_SECONDS)
    world = Mesh.of(job.compute.parallel.for_sampling).world
    return ResultCache.resume(job.checkpoints, world, seconds, job.stopping)
