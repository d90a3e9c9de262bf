"""Runs a stage on the site's ranks. The process that watches them never imports torch."""

import functools
import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from k3.config.compute import Compute, ParallelConfig
from k3.errors import UserError
from k3.pipeline.graph import SPECS
from k3.pipeline.job import Job, Metrics, deferred
from k3.records.storage import files_in
from k3.records.store import OWN_PART

if TYPE_CHECKING:
    from k3.model.parallel.mesh import RankGroup

# Starts a machine's ranks and watches over them. The watching process never imports torch.

T = TypeVar("T")

POLL_SECONDS = 0.2
CAUSE_SECONDS = 0.3
"""How long after a rank's error the death of another still counts as its cause."""


class RankDied(ChildProcessError):
    """A rank ended without a word: it was killed, or it crashed."""


class Link:
    """A rank's line to the process that started it, without which it does not live on."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self.stopping = threading.Event()
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def tell(self, message: object, kind: str = "message") -> None:
        with self._lock:
            self._pipe.send((kind, message))

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while self._pipe.recv():
                self.stopping.set()
        os.killpg(0, signal.SIGKILL)


def launch(
    work: Callable[[Link], T],
    compute: Compute,
    hear: Callable[[Any], None] = lambda message: None,
    stopping: Callable[[], bool] = lambda: False,
    preload: Sequence[str] = (),
) -> T:
    """The first rank's result of `work`, or the error that came first. No rank outlives the call.

    `hear` gets what the ranks tell. `preload` names modules to import once for all of them.
    """
    parallel = compute.parallel
    os.environ.setdefault("DS_ACCELERATOR", compute.device.partition(":")[0])
    context = multiprocessing.get_context("forkserver")
    # Importing DeepSpeed may start CUDA, which a forked process could then not use.
    zero = ["k3.model.parallel.zero"] if compute.device == "cpu" else []
    context.set_forkserver_preload(["k3.local", *preload, *zero])
    ranks: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="k3-ranks-") as folder:
        try:
            for rank in range(parallel.ranks):
                ours, theirs = context.Pipe()
                arguments = (work, compute, rank, Path(folder, "store"), dict(os.environ), theirs)
                process = context.Process(target=_run, args=arguments, name=f"rank {rank}")
                process.start()
                ranks[ours] = process
                theirs.close()
            result: T = _watch(ranks, hear, stopping)
            return result
        finally:
            for pipe, child in ranks.items():
                pipe.close()
                assert child.pid
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.kill()
            for child in ranks.values():
                child.join()


def _watch(
    ranks: dict[Connection, BaseProcess], hear: Callable[[Any], None], stopping: Callable[[], bool]
) -> Any:
    results: dict[Connection, Any] = {}
    error: BaseException | None = None
    relayed, deadline = False, 0.0
    while len(results) < len(ranks) and not (error and time.monotonic() > deadline):
        ready = wait(list(ranks), POLL_SECONDS)
        for pipe in (pipe for pipe in ranks if pipe in ready):
            try:
                kind, content = pipe.recv()
            except (EOFError, ConnectionError):
                raise _death(ranks[pipe]) from None
            if kind == "message":
                hear(content)
                continue
            results[pipe] = content
            if kind == "error" and error is None:
                error, deadline = content, time.monotonic() + CAUSE_SECONDS
        if not relayed and (relayed := stopping()):
            for pipe in ranks:
                with suppress(ConnectionError):
                    pipe.send(True)
    if error:
        raise error
    return results[next(iter(ranks))]


def _death(process: BaseProcess) -> RankDied:
    process.join(5)
    code = process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    hint = " (as happens when memory runs out)" * (code == -signal.SIGKILL)
    return RankDied(f"{process.name} {how}{hint}")


def _run(
    work: Callable[[Link], object],
    compute: Compute,
    rank: int,
    store: Path,
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    # In a session of its own, a rank hears no Ctrl-C, and its children can be ended with it.
    os.setsid()
    # Or the collector would walk, and so copy, all that the ranks share with the fork server.
    gc.freeze()
    link = Link(pipe)
    signal.signal(signal.SIGTERM, lambda *_: link.stopping.set())
    os.environ.clear()
    os.environ.update(environment)
    # Standard output belongs to `--json`, and libraries log to it.
    os.dup2(2, 1)
    try:
        if compute.parallel.ranks > 1:
            join(compute, rank, rank, store.as_uri())
        outcome: tuple[object, str] = work(link), "result"
    except BaseException as error:
        outcome = _portable(error, rank), "error"
    sys.stdout.flush()
    link.tell(*outcome)
    # If it left now, the ranks that wait for it would fail too, and hide the cause.
    link.listener.join()


def _portable(error: BaseException, rank: int) -> BaseException:
    where = f"On rank {rank}:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, UserError | OSError):
        error.add_note(where)
    return error


def join(compute: Compute, rank: int, local_rank: int, address: str) -> None:
    """Makes this process a rank: over gloo, and for tensors on a GPU over NCCL."""
    import torch

    parallel, backend, device = compute.parallel, "gloo", None
    neighbours = parallel.ranks // parallel.nodes
    if compute.device != "cpu":
        if compute.device != "cuda" or torch.cuda.device_count() < neighbours:
            raise UserError(
                f"compute.parallel puts {neighbours} ranks on a machine, so compute.device must be "
                f"cuda, with a GPU for each; it is {compute.device}, "
                f"and PyTorch finds {torch.cuda.device_count()}"
            )
        backend, device = "cpu:gloo,cuda:nccl", torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    os.environ.setdefault("DS_ACCELERATOR", compute.device)
    os.environ["LOCAL_RANK"] = str(local_rank)
    torch.set_num_threads(compute.threads or max(1, torch.get_num_threads() // neighbours))
    timeout = timedelta(seconds=parallel.timeout_seconds)
    torch.distributed.init_process_group(
        backend, address, timeout, parallel.ranks, rank, device_id=device
    )


# Runs a stage on the site's ranks: processes that it starts, or those that torchrun started.


PATIENCE = timedelta(days=30)
"""How long torchrun's other ranks wait for the first, which may be waiting for another run."""

TRAINING = {f"k3.pipeline.stages.{spec.module}" for spec in SPECS.values() if spec.trains}
RELAYED = ("report", "attach", "warn", "show", "delivered")
"""What a job tells the runner. Only the first rank is heard."""

_led: "list[RankGroup]" = []
"""The ranks that this process leads, while it does."""


@dataclass(frozen=True)
class _Order:
    """What a rank needs to run a stage."""

    module: str
    settings: object
    attach: Callable[[], Job]
    ranks: int

    def lead(self, job: Job) -> Metrics:
        """As the first rank, whose job has the artifact's folder and the means to report."""
        metrics: Metrics = importlib.import_module(self.module).run(job, self.settings)
        if job.compute.parallel.ranks > 1:
            _deliver(job)
        return metrics

    def follow(self, stopping: Callable[[], bool]) -> Metrics:
        job = self.attach()
        # Beside the store or its mirror, into which the files are then moved without a copy.
        job.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=OWN_PART, dir=job.out.parent) as out:
            silent: dict[str, Any] = dict.fromkeys(RELAYED, lambda *_: None)
            return self.lead(replace(job, out=Path(out), stopping=stopping, **silent))

    def serve(self, out: Path, link: Link) -> Metrics:
        """As a rank that `launch` started."""
        if self.ranks > 1 and int(os.environ["LOCAL_RANK"]):
            return self.follow(link.stopping.is_set)

        def relay(name: str, *arguments: object) -> None:
            link.tell((name, arguments))

        calls: dict[str, Any] = {name: functools.partial(relay, name) for name in RELAYED}
        job = replace(self.attach(), out=out, stopping=link.stopping.is_set, **calls)
        return self.lead(job)


def _deliver(job: Job) -> None:
    """Each rank stores its own files. Of those with one name, the lowest rank's is kept."""
    from k3.model.parallel.mesh import Mesh

    world, own = Mesh.of(job.compute.parallel).world, dict(files_in(job.out))
    for name in own.keys() & chain(*world.gather(list(own))[: world.rank]):
        own[name].unlink()
    files: dict[str, str] = {}
    if world.rank:  # The first rank's go with the manifest.
        files = job.checkpoints.deliver(job.out, job.name)
        shutil.rmtree(job.out)
    job.delivered(dict(ChainMap(*world.gather(files))))


@dataclass(frozen=True)
class _Call:
    """An order that is no stage."""

    function: Callable[[], object]

    def follow(self, stopping: Callable[[], bool]) -> None:
        self.function()

    def serve(self, link: Link) -> Any:
        return self.function()


def call_on_ranks(compute: Compute, function: Callable[[], T]) -> T:
    """The first rank's result of a function that all ranks call."""
    if _led:
        _led[0].first(_Call(function))
        return function()
    _require_one_machine(compute.parallel, "k3")
    result: T = launch(_Call(function).serve, compute)
    return result


def clean_device() -> None:
    """Gives back what earlier stages of this process left on its GPU, for ranks or vLLM to take."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()  # Models and engines hang in cycles.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def run_apart(job: Job, module: str, settings: object, attach: Callable[[], Job]) -> Metrics:
    """A stage of one rank in a process of its own, if this one starts ranks for other stages.

    It must leave them no trace, and only the end of a process frees its CUDA context.
    """
    if _led:
        return run_on_ranks(job, module, settings, attach)
    return _supervise(job, _Order(module, settings, attach, ranks=1))


def run_on_ranks(job: Job, module: str, settings: object, attach: Callable[[], Job]) -> Metrics:
    """`module.run(job, settings)`, on all of the site's ranks.

    `attach` is pickled, and gives a process on any machine the same job without the lease.
    """
    parallel = job.compute.parallel
    order = _Order(module, settings, attach, parallel.ranks)
    if parallel.ranks == 1:
        metrics: Metrics = importlib.import_module(module).run(job, settings)
        return metrics
    if _led:
        return _led[0].first(order).lead(job)
    _require_one_machine(parallel, job.name)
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


def _require_one_machine(parallel: ParallelConfig, what: str) -> None:
    if parallel.nodes > 1:
        raise UserError(
            f"compute.parallel.nodes is {parallel.nodes}, so {what} must be started on each "
            "machine by torchrun, or on a cluster by Flyte's PyTorch plugin"
        )


def _supervise(job: Job, order: _Order) -> Metrics:
    def hear(call: tuple[str, tuple[object, ...]]) -> None:
        getattr(job, call[0])(*call[1])

    work = functools.partial(order.serve, job.out)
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

    from k3.model.parallel.mesh import RankGroup

    rank = int(os.environ["RANK"])
    if not distributed.is_initialized():
        join(compute, rank, int(os.environ["LOCAL_RANK"]), "env://")
    world = RankGroup(tuple(range(size)), rank, distributed.new_group(None, PATIENCE, "gloo"))
    if rank:
        order: _Order | _Call | None = None
        with deferred() as stopping:
            while order := world.first(order):
                clean_device()
                order.follow(stopping)
        return None
    _led.append(world)
    try:
        result = lead()
    finally:
        _led.clear()
    world.first(None)
    return result
