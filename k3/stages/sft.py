"""Supervised fine-tuning on correct demonstrations. Quantisation-aware training starts here."""

from random import Random
from statistics import fmean, median

from k3.chat import ChatFormat
from k3.config.supervised import SFTConfig
from k3.config.tasks import TasksConfig
from k3.envs import Task
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.eval.exam import Exam, Examinee
from k3.optim import QuantileBalancer
from k3.seeds import derive
from k3.stages.demonstrations import demonstrations
from k3.stages.job import Job, Metrics
from k3.stages.training import fit, open_model, save_model
from k3.train import Learner
from k3.train.next_token import NextToken


def run(job: Job, config: SFTConfig, tasks: TasksConfig) -> Metrics:
    model, chat = open_model(job, qat=config.qat, lora=config.lora)
    for task in tasks_of(tasks):
        _require_room(task, chat)
    balancer = QuantileBalancer() if config.balance else None
    learner = Learner(model, config.optimizer, config.steps, job.compute, balancer)
    exams = [Exam(t, t.distinct("dev", config.validation_problems)) for t in tasks_of(tasks)]

    def step(index: int) -> Metrics:
        rng = Random(derive(job.seed, index))
        problems = [
            problem
            for task in tasks_of(tasks)
            for problem in task.sample(config.conversations.get(task.domain, 0), rng)
        ]
        metrics = learner.step(NextToken(), demonstrations(chat, problems, rng))
        if (index + 1) % config.validate_every == 0 or index + 1 == config.steps:
            player = Examinee(model, chat, job.compute).player()
            answers = {exam.task.domain: exam.sit(player) for exam in exams}
            metrics |= {f"success_{domain}": fmean(a.success) for domain, a in answers.items()}
            metrics["parsed"] = fmean(p for a in answers.values() for p in a.parsed)
        return metrics

    metrics = fit(job, learner, config.steps, step)
    save_model(job, model, chat)
    return metrics


def _require_room(task: Task, chat: ChatFormat) -> None:
    """A model that imitates demonstrations which it has no room for would never earn a reward."""
    rng = Random(0)
    shown = demonstrations(chat, task.sample(31, rng), rng)
    typical = median(float(e.weights.sum()) for e in shown if e.weights is not None)
    if typical > task.config.max_tokens:
        raise UserError(
            f"tasks.{task.domain}.max_tokens is {task.config.max_tokens}, and a typical "
            f"demonstration writes {typical:.0f} tokens; raise it"
        )
