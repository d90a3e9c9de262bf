"""Joins Ray, or starts it so that it neither listens beyond loopback nor calls out."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import k3.local  # noqa: F401


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Inside an open session this does nothing. An idle Ray takes CPU time, so keep it short."""
    import ray

    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="k3-ray-") as home:
        if address:
            ray.init(address, logging_level=logging.WARNING)
        else:
            with _environment(_private_home(Path(home))):
                ray.init(
                    "local", num_cpus=cpus, include_dashboard=False, logging_level=logging.WARNING
                )
        try:
            yield
        finally:
            ray.shutdown()


def _private_home(folder: Path) -> dict[str, str]:
    """Without this file in its home, a new head asks cloud metadata services where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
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
