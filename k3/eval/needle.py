"""Finding one line of a long log, by the log's length and the line's depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from k3.config.evaluate import NeedleConfig
from k3.config.tasks import DomainConfig, Effort, EnvConfig
from k3.envs import Problem, Task
from k3.envs.task import build
from k3.eval.evaluator import EvalSet, Evaluated, LoadedModel
from k3.eval.statistics import Sample, Values, share
from k3.eval.text import likelihoods
from k3.records.results import NeedleCell
from k3.seeds import derive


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
    model: Evaluated,
    effort: Effort | None,
    lines: int,
    config: NeedleConfig,
    split: str,
    max_tokens: int,
) -> Haystacks:
    problems = needle_problems(lines, config, split)
    task = Task("general", DomainConfig(envs=(problems[0].source,), max_tokens=max_tokens))
    answers = EvalSet(task, problems).evaluate(model, effort, 0)
    tokens = np.array([attempt.prompt for attempt in answers.attempts], float)
    return Haystacks(lines, answers.success.reshape(config.depths, -1), tokens)


def completed(loaded: LoadedModel, lines: int, config: NeedleConfig, split: str) -> Haystacks:
    """After the log and the question the needle starts again, and the model must end it."""
    tokenizer, pairs = loaded.chat.tokenizer, []
    for problem in needle_problems(lines, config, split):
        (message,) = build(problem.source).prompt(problem.content)
        start, _, bay = problem.content["steps"][0].removesuffix(".").rpartition(" ")
        context = tokenizer.encode(f"{message.text}\n\n{start}")
        pairs.append(([tokenizer.bos, *context], tokenizer.encode(f" {bay}")))
    found = np.array([greedy for _, greedy in likelihoods(loaded, pairs)], float)
    tokens = np.array([len(context) for context, _ in pairs], float)
    return Haystacks(lines, found.reshape(config.depths, -1), tokens)


def needle_samples(lengths: Sequence[Haystacks]) -> list[Sample]:
    each = [
        Sample(f"needle/{own.lines}", f"needle found in {own.lines} lines", own.found.ravel())
        for own in lengths
    ]
    return [*each, Sample("needle", "needle found", np.concatenate([s.top for s in each]))]
