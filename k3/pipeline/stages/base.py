"""Brings a model that was trained elsewhere into the store, once it is known to work."""

import tempfile
from pathlib import Path, PurePosixPath

import fsspec

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.checkpoint.read import parameter_counts
from k3.config.recipe import BaseConfig
from k3.errors import UserError
from k3.pipeline.job import Job, Metrics

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def run(job: Job, settings: BaseConfig) -> Metrics:
    with tempfile.TemporaryDirectory() as scratch:
        source = _fetch(settings, Path(scratch))
        # A K3 is checked from its headers. What another model does shows only as it runs.
        renderer = None
        if hub.is_published(source):
            checkpoint.load(source)
            renderer = load_renderer(source)
        checkpoint.convert(source, job.out)
        if renderer:
            renderer.save(job.out)
    size = sum(file.stat().st_size for file in job.out.rglob("*.safetensors"))
    return {"bytes": size, "parameters": parameter_counts(job.out)[0]}


def _fetch(settings: BaseConfig, scratch: Path) -> Path:
    if settings.path is None:
        return hub.pin("@".join(filter(None, (settings.name, settings.revision)))).folder()
    if "://" not in settings.path:
        return Path(settings.path)
    try:
        storage, root = fsspec.url_to_fs(settings.path)
        for file in storage.find(root, maxdepth=2):
            name = PurePosixPath(file).relative_to(root)
            if name.suffix not in PICKLES and ".." not in name.parts:
                (scratch / name).parent.mkdir(exist_ok=True)
                storage.get_file(file, str(scratch / name))
    except (ValueError, FileNotFoundError, PermissionError) as error:
        raise UserError(f"base: {settings.path}: {error}") from None
    if not (scratch / hub.CONFIG).is_file():
        raise UserError(f"base: {settings.path} holds no model: it has no {hub.CONFIG}")
    return scratch
