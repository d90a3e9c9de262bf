"""Multi-teacher on-policy distillation (MOPD): the recipe's specialists into one student."""

import functools
from itertools import cycle

import torch

from k3.config.tasks import Effort
from k3.envs.task import tasks_of
from k3.model import CausalLM
from k3.model.parallel.fsdp import local
from k3.model.parallel.shard import meta_model_of
from k3.pipeline.graph import DistillSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.on_policy import train_on_policy
from k3.pipeline.stages.training import open_model
from k3.rl.distillation import Teacher
from k3.rl.groups import Teachers
from k3.rl.rollout import Assignment
from k3.train import loading

RESIDENT = 0.25
"""The share of a GPU's memory within which all teachers stay on it."""
RESIDENT_ON_A_CPU = 2**31
"""The same in bytes, of the whole teachers."""


def run(job: Job, settings: DistillSettings) -> Metrics:
    config, sandbox = settings.config, job.compute.sandbox
    tasks = {task.domain: task for task in tasks_of(settings.tasks, sandbox)}
    folders = {(own.domain, own.effort): job.parents[own.stage] for own in settings.teachers}
    model, chat = open_model(job, qat=settings.qat, lora=config.lora)

    def load(domain: str, effort: Effort | None) -> Teacher:
        frozen = loading.frozen(folders[domain, effort], job.compute, master=False)
        return Teacher(frozen, job.compute)

    teacher = functools.cache(load) if _all_fit(model, len(folders)) else load
    specialties = [(tasks[domain], effort) for domain, effort in folders]
    sampler = Teachers(specialties, teacher, config, job.seed, model.mesh.world)
    dev = [
        Assignment(task, problem, effort)
        for task in (tasks.values() if config.validation_problems else ())
        for problem, effort in zip(
            task.distinct("dev", config.validation_problems),
            cycle(effort for domain, effort in folders if domain == task.domain),
        )
    ]
    return train_on_policy(job, model, chat, sampler, config.steps, config, dev)


def _all_fit(student: CausalLM, teachers: int) -> bool:
    """If not, each teacher is loaded for as long as it scores."""
    if student.device.type == "cpu":
        size = sum(4 * weight.numel() for weight in meta_model_of(student).parameters())
        return teachers * size <= RESIDENT_ON_A_CPU
    needed = teachers * sum(local(weight).nbytes for weight in student.parameters())
    room = RESIDENT * torch.cuda.get_device_properties(student.device).total_memory
    return all(student.mesh.world.gather(needed <= room))
