"""Packs the routed experts as MXFP4, and proves that the file is the model that was trained."""

from random import Random

from k3 import checkpoint
from k3.envs.task import tasks_of
from k3.eval.deployment import largest_logit_difference
from k3.eval.evaluator import LoadedModel
from k3.model import Quantization
from k3.pipeline.graph import QuantizeSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import specimens
from k3.pipeline.stages.training import save_model

PROOF_PROBLEMS = 8


def run(job: Job, settings: QuantizeSettings) -> Metrics:
    trained = LoadedModel.load(job.parents["model"], job.compute)
    model, chat = trained.model, trained.chat
    model.quantize(Quantization(weights=True, activations=model.precision.activations))
    save_model(job, model, chat, packed=True)
    problems = [
        p for task in tasks_of(settings.tasks) for p in task.distinct("dev", PROOF_PROBLEMS)
    ]
    examples = specimens(chat, problems, Random(job.seed), job.compute.sandbox)
    difference = largest_logit_difference(
        checkpoint.load_frozen(job.out, model.device), model, examples
    )
    if difference != 0:
        raise RuntimeError(f"the packed model's logits are {difference} from the trained model's")
    size = sum(path.stat().st_size for path in job.out.glob("*.safetensors"))
    return {"logit_difference": difference, "bytes": size}
