"""Runs a stage on the site's ranks: processes that it starts, or those that torchrun started."""

import functools
import importlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from k3.config.compute import Compute
from k3.errors import UserError
from k3.parallel.launch import Link, RankDied, join, launch
from k3.stages.job import Job, Metrics
from k3.stages.stop import deferred

if TYPE_CHECKING:
    from k3.parallel.mesh import Group

T = TypeVar("T")

PATIENCE = timedelta(days=30)
"""How long torchrun's other ranks wait for the first, which may be waiting for another run."""

TRAINING = frozenset(
    f"k3.stages.{name}"
    for name in ("pretrain", "sft", "reward_model", "specialist", "distill", "draft")
)
"""The stages that reach `fit`, and so run on the ranks and save checkpoints."""

_led: "list[Group]" = []
"""The ranks that this process leads, while it does."""


@dataclass(frozen=True)
class _Order:
    """What a rank needs to run a stage."""

    module: str
    settings: Mapping[str, object]
    attach: Callable[[], Job]

    def lead(self, job: Job) -> Metrics:
        """As the first rank, whose job has the artifact's folder and the means to report."""
        from k3.parallel.files import collect
        from k3.parallel.mesh import Mesh

        metrics: Metrics = importlib.import_module(self.module).run(job, **self.settings)
        collect(job.out, Mesh.of(job.compute.parallel).world)
        return metrics

    def follow(self, stopping: Callable[[], bool], scratch: str | None = None) -> Metrics:
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            silent: dict[str, Any] = {"report": lambda *_: None, "attach": lambda *_: None}
            return self.lead(replace(self.attach(), out=Path(out), stopping=stopping, **silent))

    def serve(self, out: Path, scratch: str, link: Link) -> Metrics:
        """As a rank that `launch` started."""
        if int(os.environ["LOCAL_RANK"]):
            return self.follow(link.stopping.is_set, scratch)
        job = replace(
            self.attach(),
            out=out,
            report=lambda *arguments: link.tell(("report", arguments)),
            attach=lambda *arguments: link.tell(("attach", arguments)),
            stopping=link.stopping.is_set,
        )
        return self.lead(job)


def run_on_ranks(
    job: Job, module: str, settings: Mapping[str, object], attach: Callable[[], Job]
) -> Metrics:
    """`module.run(job, **settings)`, on all of the site's ranks.

    `attach` is pickled, and gives a process on any machine the same job without the lease.
    """
    parallel, order = job.compute.parallel, _Order(module, dict(settings), attach)
    if parallel.ranks == 1:
        metrics: Metrics = importlib.import_module(module).run(job, **settings)
        return metrics
    if _led:
        return _led[0].first(order).lead(job)
    if parallel.nodes > 1:
        raise UserError(
            f"compute.parallel.nodes is {parallel.nodes}, so {job.name} must be started on each "
            "machine by torchrun, or on a cluster by Flyte's PyTorch plugin"
        )
    for _ in range(parallel.restarts):
        try:
            return _supervise(job, order)
        except RankDied as death:
            if job.stopping():
                raise
            logging.getLogger(__name__).warning(
                "%s: %s; all ranks start again from the last checkpoint", job.name, death
            )
            shutil.rmtree(job.out)
            job.out.mkdir()
    return _supervise(job, order)


def _supervise(job: Job, order: _Order) -> Metrics:
    def hear(call: tuple[str, tuple[object, ...]]) -> None:
        getattr(job, call[0])(*call[1])

    with tempfile.TemporaryDirectory(prefix="k3-out-") as scratch:
        work = functools.partial(order.serve, job.out, scratch)
        return launch(work, job.compute, hear, job.stopping, preload=sorted(TRAINING))


def launched(compute: Compute, lead: Callable[[], T]) -> T | None:
    """In processes that torchrun started, the first calls `lead` and the others serve its stages.

    Any other process just calls it.
    """
    size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if size == 1 or _led:
        return lead()
    if size != compute.parallel.ranks:
        raise UserError(
            f"torchrun started {size} processes, and the site's compute.parallel "
            f"makes {compute.parallel.ranks} ranks"
        )
    from torch import distributed

    from k3.parallel.mesh import Group

    rank = int(os.environ["RANK"])
    if not distributed.is_initialized():
        join(compute, rank, int(os.environ["LOCAL_RANK"]), "env://")
    world = Group(tuple(range(size)), rank, distributed.new_group(None, PATIENCE, "gloo"))
    if rank:
        order: _Order | None = None
        with deferred() as stopping:
            while order := world.first(order):
                order.follow(stopping)
        return None
    _led.append(world)
    try:
        result = lead()
    finally:
        _led.clear()
    world.first(None)
    return result
