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
from unittest import mock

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
    """Ray has no setting to leave out the dashboard's server and the autoscaler's monitor.

    One machine needs neither, and each costs a second at the start and memory to the end.
    """
    import ray
    from ray._private.node import Node

    with (
        _environment(_private_home()),
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
    ):
        ray.init(
            "local",
            num_cpus=cpus or usable_cores(),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def usable_cores() -> int:
    """Ray heeds a container's quota, but not an affinity mask."""
    from ray._private.utils import get_num_cpus

    quota = get_num_cpus(override_docker_cpu_warning=True)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else quota
    return max(1, int(min(quota, allowed)))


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
