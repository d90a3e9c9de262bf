"""Starts a machine's ranks and watches over them. The watching process never imports torch."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from k3.config.compute import Compute
from k3.errors import UserError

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
    zero = ["k3.parallel.zero"] if compute.device == "cpu" else []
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
