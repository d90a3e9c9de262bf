"""Brings a model that was trained elsewhere into the store."""

from k3.checkpoint import convert, hub
from k3.config.recipe import BaseConfig
from k3.pipeline.job import Job, Metrics


def run(job: Job, settings: BaseConfig) -> Metrics:
    convert(hub.locate(settings.path or f"{settings.name}@{settings.revision}"), job.out)
    return {"bytes": sum(file.stat().st_size for file in job.out.rglob("*.safetensors"))}
