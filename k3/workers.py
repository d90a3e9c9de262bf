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
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import k3.local  # noqa: F401
from k3.errors import UserError


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Inside an open session this does nothing. An idle Ray takes CPU time, so keep it short."""
    import ray

    if ray.is_initialized():
        yield
        return
    # Ray would answer SIGTERM by exiting, and cost a stage its last checkpoint.
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            _join(address)
        else:
            _start(cpus)
        if on_stop is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_stop)
        yield
    finally:
        ray.shutdown()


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
