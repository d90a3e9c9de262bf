"""Joins Ray, or starts it so that it neither listens beyond loopback nor calls out."""

import atexit
import functools
import logging
import os
import shutil
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import k3.local  # noqa: F401
from k3.errors import InfrastructureError, UserError

T = TypeVar("T")


class Ranks(Protocol):
    """What a session needs of a `RankGroup`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def first(self, value: T) -> T: ...

    def wait(self) -> None: ...


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Inside an open session this does nothing. An idle Ray takes CPU time, so keep it short."""
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        _connect(address, cpus)
        yield
    finally:
        ray.shutdown()


@contextmanager
def shared_session(
    address: str | None, ranks: Ranks, gpus: Sequence[str] | None = None
) -> Iterator[None]:
    """One Ray for all ranks. Without an address the first starts it, with only these GPUs."""
    import ray

    if address or ranks.size == 1:
        with ExitStack() as session:
            with _environment({} if address else _visible(gpus)):
                session.enter_context(ray_session(address))
            yield
        return
    home: dict[str, str] = {}
    if ranks.rank == 0:
        with _environment(_visible(gpus)):
            _connect(None, None)
        address, home = ray.get_runtime_context().gcs_address, _private_home()
    address, home = ranks.first((address, home))
    if ranks.rank:
        with _environment(home):  # It holds the token.
            _connect(address, None)
    # After an error Ray ends with the processes. Ended now, it would take the other ranks with it,
    # and their deaths would hide the cause.
    yield
    if ranks.rank:
        ray.shutdown()
    ranks.wait()
    ray.shutdown()


def future_of(call: Any, actor: str) -> Future[Any]:
    """Of a call on an actor. It raises what the actor raised, or that the actor died."""
    from ray.exceptions import RayTaskError

    result: Future[Any] = Future()

    def relay(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            result.set_result(done.result())
        elif isinstance(error, RayTaskError):
            error.cause.add_note(str(error))  # The traceback on the actor.
            result.set_exception(error.cause)
        else:
            result.set_exception(InfrastructureError(f"{actor} died: {error}"))

    call.future().add_done_callback(relay)
    return result


def _connect(address: str | None, cpus: int | None) -> None:
    # Ray would answer SIGTERM by exiting, and cost a stage its last checkpoint.
    on_stop = signal.getsignal(signal.SIGTERM)
    if address:
        _join(address)
    else:
        _start(cpus)
    if on_stop is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_stop)


def _visible(gpus: Sequence[str] | None) -> dict[str, str]:
    return {} if gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"compute.ray.address: cannot join {address}: {error}") from None


def _start(cpus: int | None) -> None:
    import ray

    with _environment(_private_home()):
        ray.init(
            "local",
            num_cpus=cpus or usable_cores(),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def usable_cores() -> int:
    """Within both a container's quota and the affinity mask; Ray heeds only the first."""
    import joblib

    return int(joblib.cpu_count())


@functools.cache
def _private_home() -> dict[str, str]:
    """Without a bootstrap file in its home, a new head asks cloud metadata services where it runs.

    The folder lasts as long as the process, which remembers the token that Ray first wrote there.
    Links keep the user's settings for object stores and model hubs within the workers' reach.
    """
    folder = Path(tempfile.mkdtemp(prefix="k3-ray-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    for name in (".aws", ".azure", ".config"):
        if (settings := Path.home() / name).exists():
            (folder / name).symlink_to(settings)
    return {
        "HOME": str(folder),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
