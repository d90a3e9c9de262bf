"""Supervised fine-tuning on demonstrations and on the user's conversations. QAT starts here."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from random import Random
from statistics import fmean, median

from k3.chat import Renderer
from k3.chat.pictures import patchify
from k3.config.inputs import resolve
from k3.config.sandbox import SandboxConfig
from k3.data.chats import Chats, Tokenised
from k3.data.clean.dedup import EvaluationSets
from k3.data.report import totals, write_report
from k3.envs import Problem, Task
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.eval.evaluator import EvalSet
from k3.pipeline.graph import SFTSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import demonstrations
from k3.pipeline.stages.training import fit, open_model, player_of, save_model
from k3.records.batch import Example
from k3.seeds import derive
from k3.train import Learner
from k3.train.balance import QuantileBalancer
from k3.train.next_token import NextToken, read

TRIES = 20
"""Rounds of drawing, where only some of a domain's problems have a demonstration."""


def run(job: Job, settings: SFTSettings) -> Metrics:
    with tempfile.TemporaryDirectory(prefix="k3-chats-") as scratch:
        return _train(job, settings, Path(scratch))


def _train(job: Job, settings: SFTSettings, scratch: Path) -> Metrics:
    config, tasks, held_back = settings.config, settings.tasks, EvaluationSets(settings.held_back)
    model, chat = open_model(job, qat=bool(settings.qat), lora=config.lora)
    sandbox, vision = job.compute.sandbox, model.config.vision is not None
    counts = [(task, n) for task in tasks_of(tasks) if (n := config.conversations.get(task.domain))]
    for task, _ in counts:
        _require_room(task, chat, sandbox)
    own = {
        f"sft.files.{i}": Chats(files, chat, held_back, scratch / str(i), vision=vision)
        for i, files in enumerate(config.files)
    }
    tallies = {key: chats.tally for key, chats in own.items()}
    if own:
        job.attach("conversations.html", write_report(job.out, "conversations", tallies))
    held_out = _examples(
        c for chats in own.values() for c in chats.held_out(config.validation_problems)
    )
    objective = resolve(config.objective, "sft.objective") if config.objective else NextToken()
    balancer = QuantileBalancer() if config.balance else None
    learner = Learner(model, config.optimizer, config.steps, job.compute, balancer)
    exams = [EvalSet(t, t.distinct("dev", config.validation_problems)) for t in tasks_of(tasks)]

    def step(index: int) -> Metrics:
        rng = Random(derive(job.seed, index))
        drawn = [(task, task.sample(count, rng)) for task, count in counts]
        examples = [e for task, ps in drawn for e in _shown(task, ps, chat, rng, sandbox)]
        for key, chats in own.items():
            examples += _examples(chats.step(index, derive(job.seed, key)))
        metrics = learner.step(objective, examples)
        if (index + 1) % config.validate_every == 0 or index + 1 == config.steps:
            with player_of(learner, chat) as player:
                answers = {exam.task.domain: exam.sit(player) for exam in exams}
            metrics |= {f"success_{domain}": fmean(a.success) for domain, a in answers.items()}
            if answers:
                metrics["parsed"] = fmean(p for a in answers.values() for p in a.parsed)
            if held_out:
                reading = read(model, held_out, job.compute)
                metrics["validation_loss"] = reading.nats / reading.tokens
        return metrics

    metrics = fit(job, learner, config.steps, step)
    save_model(job, model, chat)
    counted = totals(tallies) if own else {}
    return metrics | {f"conversations_{name}": count for name, count in counted.items()}


def _examples(chats: Iterable[Tokenised]) -> list[Example]:
    return [Example(c.tokens, c.weights, [patchify(p) for p in c.pictures]) for c in chats]


def _shown(
    task: Task, problems: list[Problem], chat: Renderer, rng: Random, sandbox: SandboxConfig
) -> list[Example]:
    """As many as `problems`: others are drawn for those that have no demonstration."""
    examples = demonstrations(chat, problems, rng, sandbox)
    for _ in range(TRIES):
        if missing := len(problems) - len(examples):
            examples += demonstrations(chat, task.sample(missing, rng), rng, sandbox)
    if not examples:
        raise UserError(
            f"sft.conversations.{task.domain}: its environments give too few demonstrations; "
            "set it to 0, and bring conversations in sft.files"
        )
    return examples


def _require_room(task: Task, chat: Renderer, sandbox: SandboxConfig) -> None:
    """A model that imitates demonstrations which it has no room for would never earn a reward."""
    rng = Random(0)
    shown = _shown(task, task.sample(31, rng), chat, rng, sandbox)
    typical = median(float(e.weights.sum()) for e in shown if e.weights is not None)
    if typical > task.config.max_tokens:
        raise UserError(
            f"tasks.{task.domain}.max_tokens is {task.config.max_tokens}, and a typical "
            f"demonstration writes {typical:.0f} tokens; raise it"
        )
