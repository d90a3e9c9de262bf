"""Checks and runs a recipe's benchmarks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from k3.config.evaluate import BenchmarkConfig, EvaluateSettings
from k3.config.sandbox import SandboxConfig
from k3.config.section import needs_extra
from k3.config.tasks import DomainConfig
from k3.envs import Task
from k3.envs.task import every_problem
from k3.envs.trial import check_entry
from k3.errors import UserError
from k3.eval.plan import CENTRED_MEAN
from k3.eval.statistics import Sample

if TYPE_CHECKING:
    from k3.eval.evaluator import Evaluated, LoadedModel
    from k3.eval.remote import Remote


def check_benchmarks(
    benchmarks: Mapping[str, BenchmarkConfig], sandbox: SandboxConfig, *, endpoint: bool = False
) -> None:
    """Reads each one's data, so that a mistake shows before a model is trained or loaded."""
    for name, config in benchmarks.items():
        if config.env:
            check_entry(config.env, f"evaluate.benchmarks.{name}.env", sandbox)
            continue
        with _at(name):
            from k3.eval.benchmarks.tasks import load_tasks

            if load_tasks(config).needs_likelihoods and endpoint:
                raise UserError(
                    f"{config.task} needs likelihoods, and a chat endpoint gives none; "
                    f"leave it out with --set evaluate.benchmarks.{name}=null"
                )


def benchmark_samples(
    subject: "LoadedModel | Remote",
    player: "Evaluated",
    settings: EvaluateSettings,
) -> list[Sample]:
    from k3.eval.evaluator import EvalSet

    samples, guessed = [], []
    for name, config in settings.config.active_benchmarks.items():
        key, effort = f"benchmark/{name}", config.effort if settings.efforts else None
        if config.env:
            task = Task("general", DomainConfig(envs=(config.env,), max_tokens=config.max_tokens))
            eval_set = EvalSet(task, every_problem(config.env, config.limit, subject.sandbox))
            sample = Sample(key, name, eval_set.evaluate(player, effort, 0).success)
        else:
            with _at(name):
                from k3.eval.benchmarks.models import language_model
                from k3.eval.benchmarks.tasks import load_tasks

                model = language_model(subject, player, config, effort)
                sample = load_tasks(config).run(model, key, name)
        samples.append(sample)
        if config.chance is not None:
            guessed.append((sample, config.chance))
    return samples + ([centred_mean(guessed)] if guessed else [])


def centred_mean(benchmarks: list[tuple[Sample, float]]) -> Sample:
    """Each counts alike, with chance as 0 and full marks as 1: nanochat's ChatCORE."""
    weights = np.concatenate([np.full(len(s.top), 1 / len(s.top)) for s, _ in benchmarks])
    centred = np.concatenate([(s.top - chance) / (1 - chance) for s, chance in benchmarks])
    return Sample(CENTRED_MEAN, "benchmarks: centred mean", weights * centred, weights, True)


@contextmanager
def _at(name: str) -> Iterator[None]:
    try:
        with needs_extra("eval", "a task of lm-eval"):
            yield
    except UserError as error:
        raise UserError(f"evaluate.benchmarks.{name}: {error}") from None
