"""Brings a model that was trained elsewhere into the store, once it is known to work."""

import tempfile
from pathlib import Path

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.checkpoint.read import loads_anywhere, parameter_counts
from k3.config.recipe import BaseConfig
from k3.pipeline.job import Job, Metrics
from k3.pipeline.models import download


def run(job: Job, settings: BaseConfig) -> Metrics:
    with tempfile.TemporaryDirectory() as scratch:
        source = _fetch(settings, Path(scratch))
        # A K3 is checked from its headers. What another model does shows only as it runs.
        renderer = None
        if hub.is_published(source):
            _check_published(source)
            renderer = load_renderer(source)
        checkpoint.convert(source, job.out)
        if renderer:
            renderer.save(job.out)
    size = sum(file.stat().st_size for file in job.out.rglob("*.safetensors"))
    return {"bytes": size, "parameters": parameter_counts(job.out)[0]}


def _check_published(folder: Path) -> None:
    """A larger model is first run by the next stage, which has the devices for it."""
    if loads_anywhere(folder):
        checkpoint.load(folder)


def _fetch(settings: BaseConfig, scratch: Path) -> Path:
    if settings.path is None:
        return hub.pin("@".join(filter(None, (settings.name, settings.revision)))).folder()
    return download(settings.path, into=scratch) if "://" in settings.path else Path(settings.path)
