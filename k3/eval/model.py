"""One model on its own: the same measurements for `k3 eval` and for the `evaluate` stage."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from random import Random

import numpy as np

from k3.config.evaluate import PARTS, EvaluateConfig, NeedleConfig
from k3.config.tasks import DomainConfig, EnvConfig, TasksConfig
from k3.envs import Problem, Task
from k3.envs.task import build, tasks_of
from k3.eval.benchmarks import benchmark_samples
from k3.eval.environments import DomainScores, domain_samples, eval_sets, pass_at_k, picture_samples
from k3.eval.evaluator import EvalSet, Evaluated, LoadedModel
from k3.eval.remote import Remote
from k3.eval.statistics import Sample, Values, share
from k3.eval.text import likelihoods
from k3.records.results import NeedleCell
from k3.seeds import derive

# Finding one line of a long log, by the log's length and the line's depth.


@dataclass(frozen=True)
class Haystacks:
    """The logs of one length."""

    lines: int
    found: Values
    """[depths, samples]"""
    tokens: Values
    """Each prompt's length."""

    def cells(self, stage: str) -> list[NeedleCell]:
        tokens = 0 if np.isnan(self.tokens).any() else round(self.tokens.mean())
        depths = np.linspace(0, 1, len(self.found)).tolist()
        return [
            NeedleCell(tokens, d, share(stage, f"needle: {self.lines} lines, {d:.0%} deep", found))
            for d, found in zip(depths, self.found, strict=True)
        ]


def needle_problems(lines: int, config: NeedleConfig, split: str) -> list[Problem]:
    """By depth, then by sample."""
    source = EnvConfig(name="needle", options={"lines": lines})
    env, rng = build(source), Random(derive("needle", split, lines))
    return [
        Problem(source, env.generate(rng) | {"places": [round(depth * (lines - 1))]})
        for depth in np.linspace(0, 1, config.depths).tolist()
        for _ in range(config.samples)
    ]


def asked(
    candidate: Evaluated, lines: int, config: NeedleConfig, split: str, max_tokens: int
) -> Haystacks:
    problems = needle_problems(lines, config, split)
    task = Task("general", DomainConfig(envs=(problems[0].source,), max_tokens=max_tokens))
    answers = EvalSet(task, problems).sit(candidate, temperature=0)
    tokens = np.array([attempt.prompt for attempt in answers.attempts], float)
    return Haystacks(lines, answers.success.reshape(config.depths, -1), tokens)


def completed(examinee: LoadedModel, lines: int, config: NeedleConfig, split: str) -> Haystacks:
    """After the log and the question the needle starts again, and the model must end it."""
    tokenizer, pairs = examinee.chat.tokenizer, []
    for problem in needle_problems(lines, config, split):
        (message,) = build(problem.source).prompt(problem.content)
        start, _, bay = problem.content["steps"][0].removesuffix(".").rpartition(" ")
        context = tokenizer.encode(f"{message.text}\n\n{start}")
        pairs.append(([tokenizer.bos, *context], tokenizer.encode(f" {bay}")))
    found = np.array([greedy for _, greedy in likelihoods(examinee, pairs)], float)
    tokens = np.array([len(context) for context, _ in pairs], float)
    return Haystacks(lines, found.reshape(config.depths, -1), tokens)


def needle_samples(lengths: Sequence[Haystacks]) -> list[Sample]:
    each = [
        Sample(f"needle/{own.lines}", f"needle found in {own.lines} lines", own.found.ravel())
        for own in lengths
    ]
    return [*each, Sample("needle", "needle found", np.concatenate([s.top for s in each]))]


@dataclass(frozen=True)
class Profile:
    samples: list[Sample] = field(default_factory=list)
    marked: list[tuple[EvalSet, DomainScores]] = field(default_factory=list)
    haystacks: list[Haystacks] = field(default_factory=list)


def profile(
    subject: LoadedModel | Remote,
    tasks: TasksConfig,
    config: EvaluateConfig,
    parts: Collection[str] = PARTS,
) -> Profile:
    found = Profile()
    samples, split = found.samples, config.split
    with subject.playing() as candidate:
        for exam in eval_sets(tasks, config, config.problems) if "environments" in parts else ():
            found.marked.append((exam, marks := DomainScores.of(exam, candidate)))
            samples += domain_samples(exam, marks)
        for task in tasks_of(tasks) if "pass@k" in parts else ():
            samples += (
                pass_at_k(candidate, task, split, config.pass_at_k) if config.pass_at_k else ()
            )
        for task in tasks_of(tasks) if "vision" in parts else ():
            samples += picture_samples(candidate, task, split, config.problems)
        if config.needle and "needle" in parts:
            found.haystacks.extend(_needle(subject, candidate, config.needle, split, tasks))
            samples += needle_samples(found.haystacks)
        if "benchmarks" in parts:
            samples += benchmark_samples(subject, candidate, config.active_benchmarks)
    return found


def _needle(
    subject: LoadedModel | Remote,
    candidate: Evaluated,
    config: NeedleConfig,
    split: str,
    tasks: TasksConfig,
) -> list[Haystacks]:
    if isinstance(subject, LoadedModel) and config.method == "completion":
        return [completed(subject, lines, config, split) for lines in config.lines]
    room = tasks.general.max_tokens
    return [asked(candidate, lines, config, split, room) for lines in config.lines]
