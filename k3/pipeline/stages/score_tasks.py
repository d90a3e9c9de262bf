"""A trial's fine-tuned model on held-out problems. Each domain weighs the same."""

import json
from collections import defaultdict
from random import Random
from statistics import fmean

from k3.data.corpus import Split
from k3.envs import Task
from k3.eval.evaluator import EvalSet, LoadedModel
from k3.model import Quantization
from k3.pipeline.graph import TaskScoreSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import demonstrations
from k3.rl.judges import open_judge
from k3.train.next_token import read


def run(job: Job, settings: TaskScoreSettings) -> Metrics:
    measures, effort = settings.measures, settings.effort
    opened = open_judge(settings.judge, job.compute, job.parents.get("judge"))
    loaded = LoadedModel.load(job.parents["model"], job.compute, opened)
    if settings.rounded:
        loaded.model.quantize(Quantization(weights=True, activations=True))
    splits: tuple[tuple[str, Split], ...] = (("", "test"), ("dev_", "dev"))
    eval_sets = [
        (prefix, EvalSet(task, task.distinct(split, measures.problems)))
        for task in (Task(domain, config) for domain, config in settings.tasks.items())
        for prefix, split in splits
    ]
    values = defaultdict[str, list[float]](list)
    with loaded.playing() as player:
        for prefix, eval_set in eval_sets:
            answers = eval_set.evaluate(player, effort, 1)
            values[f"{prefix}success"].append(fmean(answers.success))
            if not prefix:
                greedy = eval_set.evaluate(player, effort, 0)
                values["greedy_success"].append(fmean(greedy.success))
                values["tokens"].append(fmean(answers.spent))
    for prefix, eval_set in eval_sets:
        if shown := demonstrations(loaded.chat, eval_set.problems, Random(0), job.compute.sandbox):
            reading = read(loaded.model, shown, job.compute)
            values[f"{prefix}demonstration_loss"].append(reading.nats / reading.tokens)
    metrics = {name: fmean(own) for name, own in values.items()}
    (job.out / "score.json").write_text(json.dumps({"version": 1, "metrics": metrics}))
    return metrics
