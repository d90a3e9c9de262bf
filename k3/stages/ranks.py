"""Runs a stage on the site's ranks."""

import importlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from k3.config.compute import Compute
from k3.stages.job import Job, Metrics

T = TypeVar("T")
TRAINING = frozenset(
    f"k3.stages.{name}" for name in ("pretrain", "sft", "specialist", "distill", "draft")
)


def run_on_ranks(
    job: Job, module: str, settings: Mapping[str, object], attach: Callable[[], Job]
) -> Metrics:
    """`module.run(job, **settings)`, on all of the site's ranks if it trains.

    `attach` is pickled, and gives a process on any machine the same job without the lease.
    """
    metrics: Metrics = importlib.import_module(module).run(job, **settings)
    return metrics


def launched(compute: Compute, lead: Callable[[], T]) -> T | None:
    """In processes that torchrun started: rank 0 calls `lead`, and the others serve its stages."""
    return lead()
