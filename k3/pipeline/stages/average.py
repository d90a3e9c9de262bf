"""The mean of the specialists' weights: the free baseline of distillation."""

from torch import Tensor

from k3 import checkpoint
from k3.checkpoint.write import copy_companions
from k3.model import CausalLM
from k3.pipeline.graph import AverageSettings
from k3.pipeline.job import Job, Metrics


def run(job: Job, settings: AverageSettings) -> Metrics:
    first, *others = job.parents.values()
    model = checkpoint.load(first)
    mean = _weights(model)
    for count, folder in enumerate(others, 2):
        for name, weight in _weights(checkpoint.load(folder)).items():
            mean[name].lerp_(weight, 1 / count)
    checkpoint.save(model, job.out)
    copy_companions(first, job.out)
    return {"models": len(job.parents)}


def _weights(model: CausalLM) -> dict[str, Tensor]:
    """Tied weights once, or they would move twice."""
    return {name: weight.detach() for name, weight in model.changing_state().items()}
