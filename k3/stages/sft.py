"""Supervised fine-tuning on correct demonstrations. Quantisation-aware training starts here."""

from random import Random
from statistics import fmean

from k3.config.recipe import SFTConfig, TasksConfig
from k3.envs.task import tasks_of
from k3.eval.exam import Exam, Examinee
from k3.model import Quantization
from k3.optim import QuantileBalancer
from k3.seeds import derive
from k3.stages.job import Job, Metrics
from k3.stages.training import demonstrations, fit, open_model, save_model
from k3.train import Learner
from k3.train.next_token import NextToken


def run(job: Job, config: SFTConfig, tasks: TasksConfig) -> Metrics:
    model, chat = open_model(job, lora=config.lora)
    model.quantize(Quantization(weights=config.qat, activations=config.qat))
    # Adapters leave the routers frozen, and so their biases too.
    balancer = None if config.lora else QuantileBalancer(config.balance_smoothing)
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
