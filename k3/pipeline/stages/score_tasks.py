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
    examinee = LoadedModel.load(job.parents["model"], job.compute, opened)
    if settings.rounded:
        examinee.model.quantize(Quantization(weights=True, activations=True))
    splits: tuple[tuple[str, Split], ...] = (("", "test"), ("dev_", "dev"))
    exams = [
        (prefix, EvalSet(task, task.distinct(split, measures.problems)))
        for task in (Task(domain, config) for domain, config in settings.tasks.items())
        for prefix, split in splits
    ]
    values = defaultdict[str, list[float]](list)
    with examinee.playing() as player:
        for prefix, exam in exams:
            answers = exam.sit(player, effort)
            values[f"{prefix}success"].append(fmean(answers.success))
            if not prefix:
                greedy = exam.sit(player, effort, temperature=0)
                values["greedy_success"].append(fmean(greedy.success))
                values["tokens"].append(fmean(answers.spent))
    for prefix, exam in exams:
        if shown := demonstrations(examinee.chat, exam.problems, Random(0), job.compute.sandbox):
            reading = read(examinee.model, shown, job.compute)
            values[f"{prefix}demonstration_loss"].append(reading.nats / reading.tokens)
    metrics = {name: fmean(own) for name, own in values.items()}
    (job.out / "score.json").write_text(json.dumps({"version": 1, "metrics": metrics}))
    return metrics
