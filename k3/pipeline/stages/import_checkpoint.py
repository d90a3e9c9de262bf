"""Brings a checkpoint in the official format into the store."""

from pathlib import Path

from k3.checkpoint import convert
from k3.pipeline.job import Job, Metrics


def run(job: Job, *, source: Path) -> Metrics:
    convert(source, job.out)
    return {"bytes": sum(file.stat().st_size for file in job.out.rglob("*.safetensors"))}
