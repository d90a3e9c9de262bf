"""The mean of the specialists' weights: the free baseline of distillation. No model is loaded."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from k3.checkpoint import hub, shards
from k3.checkpoint.description import CONFIG, read_description
from k3.checkpoint.read import read_weights, recode
from k3.checkpoint.write import copy_companions, write_parts
from k3.model.parallel.mesh import RankGroup
from k3.pipeline.graph import AverageSettings
from k3.pipeline.job import Job, Metrics

SHARD_BYTES = 5e9


def run(job: Job, settings: AverageSettings) -> Metrics:
    folders = list(job.parents.values())
    (_published if hub.is_published(folders[0]) else _k3)(folders, job.out)
    copy_companions(folders[0], job.out)
    return {"models": len(folders)}


def _k3(folders: Sequence[Path], out: Path) -> None:
    """A mean of experts lies off MXFP4's grid, so it is not packed."""
    streams = [recode(read_weights(f, read_description(f)), packed=False) for f in folders]
    means = ((same[0][0], _mean(t for _, t in same)) for same in zip(*streams, strict=True))
    description = read_description(folders[0])
    usage = description.usage.model_copy(update={"dtype": "float32"})
    write_parts(
        replace(description, packed=False, usage=usage), means, out, SHARD_BYTES, RankGroup()
    )


def _published(folders: Sequence[Path], out: Path) -> None:
    stored = list(map(shards.scan, folders))
    means = ((name, _mean(own[name].read() for own in stored)) for name in sorted(stored[0]))
    shards.write(means, out, SHARD_BYTES, RankGroup())
    shutil.copyfile(folders[0] / CONFIG, out / CONFIG)


def _mean(tensors: Iterable[Tensor]) -> Tensor:
    """In fp32. Where all agree, as frozen weights do, it is exactly their value."""
    mean = next(remaining := iter(tensors))
    if not torch.is_floating_point(mean):
        return mean
    for count, tensor in enumerate(remaining, 2):
        mean = mean.float().lerp_(tensor.float(), 1 / count)
    return mean
