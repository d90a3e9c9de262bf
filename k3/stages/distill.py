"""Multi-teacher on-policy distillation: nine specialists into one student."""

from collections import defaultdict
from random import Random
from statistics import fmean

from k3.checkpoint import load_frozen
from k3.config.rl import DistillConfig
from k3.config.tasks import TasksConfig
from k3.envs.task import tasks_of
from k3.infer import BuiltinEngine
from k3.records.trajectory import Trajectory
from k3.rl.advantages import against_teacher
from k3.rl.driver import Groups, OnPolicy
from k3.rl.rollout import Assignment
from k3.seeds import derive
from k3.stages.job import Job, Metrics
from k3.stages.names import SPECIALISTS, specialist_name
from k3.stages.training import fit, open_model, save_model


def run(job: Job, config: DistillConfig, qat: bool, tasks: TasksConfig) -> Metrics:
    model, chat = open_model(job, qat=qat, lora=config.lora)
    teachers = {
        name: BuiltinEngine(load_frozen(job.parents[name], model.device), job.compute)
        for name in SPECIALISTS
    }
    driver = OnPolicy(model, chat, config.policy, config.optimizer, config.steps, job.compute)

    def step(index: int) -> Metrics:
        seed = derive(job.seed, index)
        rng = Random(seed)
        assignments = [
            Assignment(task, problem, effort)
            for task in tasks_of(tasks)
            for effort, count in sorted(config.problems.items())
            for problem in task.sample(count, rng)
        ]

        def judge(played: list[Trajectory]) -> tuple[Groups, Metrics]:
            lessons = defaultdict(list)
            for a, trajectory in zip(assignments, played, strict=True):
                lessons[specialist_name(a.task.domain, a.effort)].append(trajectory)
            examples = [
                example
                for name, own in lessons.items()
                for example in against_teacher(
                    own, teachers[name], config.policy.temperature, config.reward_clip
                )
            ]
            rewards = [float(e.advantages.sum()) for e in examples if e.advantages is not None]
            return [[example] for example in examples], {"episode_kl": -fmean(rewards)}

        return driver.step(assignments, judge, seed)

    metrics = fit(job, driver.learner, config.steps, step)
    save_model(job, model, chat)
    return metrics
