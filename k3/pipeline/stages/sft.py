"""Supervised fine-tuning on the environments' demonstrations and on the user's conversations."""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean, median

from k3.chat import Renderer
from k3.chat.images import patchify
from k3.config.inputs import resolve
from k3.config.sandbox import SandboxConfig
from k3.config.supervised import SFTConfig
from k3.config.tasks import Effort
from k3.data.chats import Chats, Tokenised
from k3.data.clean.dedup import EvaluationSets
from k3.data.report import totals, write_report
from k3.data.shards import shuffled
from k3.envs import Problem, Task
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.model import K3
from k3.model.balance import QuantileBalancer
from k3.pipeline.graph import SFTSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import demonstrations
from k3.pipeline.stages.training import (
    Training,
    Validation,
    fit,
    open_model,
    open_replay,
    play_validation,
    player_of,
    save_model,
    starting_model,
    validate,
)
from k3.records.batch import Example
from k3.rl.distillation import SoftTargets
from k3.rl.rollout import Assignment
from k3.seeds import derive
from k3.train import Learner, Objective
from k3.train.next_token import NextToken

TRIES = 20
"""Draws of more problems, where only some of a domain's have a demonstration."""


def run(job: Job, settings: SFTSettings) -> Metrics:
    with tempfile.TemporaryDirectory(prefix="k3-chats-") as scratch:
        return _train(job, settings, Path(scratch))


def _train(job: Job, settings: SFTSettings, scratch: Path) -> Metrics:
    config, held_back = settings.config, EvaluationSets(settings.held_back)
    model, chat = open_model(job, qat=settings.qat, lora=config.lora)
    if config.balance and not isinstance(model, K3):
        raise UserError("sft.balance: Quantile Balancing needs K3's routers")
    effort: Effort | None = "max" if "max" in settings.efforts else None
    shown = _Demonstrations(chat, settings.efforts, job.compute.sandbox)
    tasks = tasks_of(settings.tasks, job.compute.sandbox)
    counts = [(t, n) for t in tasks if (n := config.conversations.get(t.domain))]
    for task, _ in counts:
        shown.require_room(task)
    files = {
        f"sft.files.{i}": Chats(
            own.model_copy(update={"effort": own.effort or effort}),
            chat,
            held_back,
            scratch / str(i),
            vision=model.takes_images,
        )
        for i, own in enumerate(config.files)
    }
    tallies = {key: chats.tally for key, chats in files.items()}
    if files:
        job.attach("conversations.html", write_report(job.out, "conversations", tallies))
    streams = _streams(files, config)
    steps = config.steps or math.ceil((config.epochs or 1) * max(s.epoch for s in streams))

    size = config.validation_problems
    dev = [Assignment(t, problem, effort) for t, _ in counts for problem in t.distinct("dev", size)]
    held_out = _examples(c for chats in files.values() for c in chats.held_out(size))
    held_out += shown.of([assignment.problem for assignment in dev], Random(0))

    teacher = starting_model(job, model) if config.kl else None
    replay = open_replay(job, model, chat, config.replay)
    objective: Objective = SoftTargets(config.kl, cross_entropy=1) if teacher else NextToken()
    if config.objective:
        objective = resolve(config.objective, "sft.objective")
    balancer = QuantileBalancer() if config.balance else None
    learner = Learner(model, config.optimizer, steps, job.compute, balancer)

    def step(index: int) -> Metrics:
        rng = Random(derive(job.seed, index))
        drawn = [(task, task.sample(count, rng)) for task, count in counts]
        examples = [e for task, problems in drawn for e in shown.as_many(task, problems, rng)]
        examples += [e for stream in streams for e in stream.step(index, job.seed)]
        examples = teacher.label(examples) if teacher else examples
        return learner.step(objective, examples, auxiliary=replay.term(index) if replay else None)

    def measure() -> Metrics:
        metrics = validate(learner, NextToken(), held_out)
        # A model that has yet to learn the format would write every episode to its limit.
        if dev and learner.done:
            with player_of(learner, chat) as player:
                played = play_validation(player, dev, temperature=1)
            for domain, own in played.items():
                metrics[f"success_{domain}"] = fmean(trajectory.reward for trajectory in own)
            if parsed := [p for own in played.values() for t in own for p in t.parsed]:
                metrics["parsed"] = fmean(parsed)
        return metrics

    save = partial(save_model, job, model, chat)
    metrics = fit(job, learner, Training(steps, step, save, config, Validation(measure)))
    set_aside = sum(chats.tally.kept - len(chats) for chats in files.values())
    counted = totals(tallies) | {"held_out": set_aside} if files else {}
    return metrics | {f"conversations_{name}": count for name, count in counted.items()}


@dataclass(frozen=True)
class _Stream:
    """The conversations of some files, shuffled together once an epoch."""

    name: str
    files: Sequence[Chats]
    per_step: int

    @property
    def epoch(self) -> float:
        """In steps."""
        return sum(map(len, self.files)) / self.per_step

    def step(self, index: int, seed: int) -> list[Example]:
        *starts, total = accumulate(map(len, self.files), initial=0)
        places = shuffled(total, index * self.per_step, self.per_step, derive(seed, self.name))
        owners = ((bisect_right(starts, place) - 1, place) for place in places)
        return _examples(self.files[owner][place - starts[owner]] for owner, place in owners)


def _streams(files: dict[str, Chats], config: SFTConfig) -> list[_Stream]:
    streams = [_Stream(key, [c], n) for key, c in files.items() if (n := c.config.per_step)]
    if pooled := [chats for chats in files.values() if not chats.config.per_step]:
        streams.append(_Stream("sft.files", pooled, config.batch_conversations))
    return streams


def _examples(chats: Iterable[Tokenised]) -> list[Example]:
    return [Example(c.tokens, c.weights, [patchify(image) for image in c.images]) for c in chats]


@dataclass(frozen=True)
class _Demonstrations:
    chat: Renderer
    efforts: Sequence[Effort]
    sandbox: SandboxConfig

    def of(self, problems: Sequence[Problem], rng: Random) -> list[Example]:
        return demonstrations(self.chat, problems, rng, self.sandbox, self.efforts)

    def as_many(self, task: Task, problems: list[Problem], rng: Random) -> list[Example]:
        """Other problems are drawn for those that have no demonstration."""
        examples = self.of(problems, rng)
        for _ in range(TRIES):
            if missing := len(problems) - len(examples):
                examples += self.of(task.sample(missing, rng), rng)
        if not examples:
            raise UserError(
                f"sft.conversations.{task.domain}: its environments give too few demonstrations; "
                "set it to 0, and bring conversations in sft.files"
            )
        return examples

    def require_room(self, task: Task) -> None:
        """A model that imitates demonstrations which it has no room for would earn no reward."""
        rng = Random(0)
        shown = self.as_many(task, task.sample(31, rng), rng)
        typical = median(float(e.weights.sum()) for e in shown if e.weights is not None)
        if typical > task.config.max_tokens:
            raise UserError(
                f"tasks.{task.domain}.max_tokens is {task.config.max_tokens}, and a typical "
                f"demonstration writes {typical:.0f} tokens; raise it"
            )
