"""Multi-teacher on-policy distillation: nine specialists into one student."""

import functools

import torch

from k3.checkpoint import load_frozen
from k3.config.recipe import specialist_name
from k3.config.tasks import Domain, Effort
from k3.envs.task import tasks_of
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.model import K3
from k3.model.size import measure
from k3.pipeline.graph import DistillSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.on_policy import train_on_policy
from k3.pipeline.stages.training import open_model
from k3.rl.groups import Teachers

RESIDENT = 0.25
"""The share of a GPU's memory within which all teachers stay on it."""


def run(job: Job, settings: DistillSettings) -> Metrics:
    config, tasks, qat = settings.config, settings.tasks, bool(settings.qat)
    model, chat = open_model(job, qat=qat, lora=config.lora)

    def load(domain: Domain, effort: Effort) -> Engine:
        """A teacher only scores, which needs no serving engine."""
        folder = job.parents[specialist_name(domain, effort)]
        return BuiltinEngine(load_frozen(folder, model.device), job.compute)

    teacher = functools.cache(load) if _all_fit(model, len(settings.teachers)) else load
    curriculum = Teachers(tasks_of(tasks), teacher, config, job.seed)
    return train_on_policy(
        job, model, chat, curriculum, config.steps, config.policy, config.rollouts, config.optimizer
    )


def _all_fit(student: K3, teachers: int) -> bool:
    """If not, each teacher is loaded for as long as it scores."""
    if student.device.type == "cpu":
        return True
    needed = teachers * 4 * measure(student.config).total
    return bool(needed <= RESIDENT * torch.cuda.get_device_properties(student.device).total_memory)
