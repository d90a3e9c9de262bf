"""A trial's fine-tuned model on held-out problems. Each domain weighs the same."""

import json
from collections import defaultdict
from collections.abc import Mapping
from random import Random
from statistics import fmean

from k3.config.experiment import Measures
from k3.config.tasks import Domain, DomainConfig, Effort
from k3.envs import Task
from k3.eval.exam import Exam, Examinee
from k3.model import Quantization
from k3.stages.demonstrations import demonstrations
from k3.stages.job import Job, Metrics
from k3.train.validation import read


def run(
    job: Job,
    measures: Measures,
    rounded: bool,
    tasks: Mapping[Domain, DomainConfig],
    effort: Effort,
) -> Metrics:
    examinee = Examinee.load(job.parents["model"], job.compute)
    if rounded:
        examinee.model.quantize(Quantization(weights=True, activations=True))
    player, values = examinee.player(), defaultdict[str, list[float]](list)
    for task in (Task(domain, config) for domain, config in tasks.items()):
        test, dev = (Exam(task, task.distinct(s, measures.problems)) for s in ("test", "dev"))
        answers = test.sit(player, effort)
        values["success"].append(fmean(answers.success))
        values["dev_success"].append(fmean(dev.sit(player, effort).success))
        values["greedy_success"].append(fmean(test.sit(player, effort, temperature=0).success))
        values["tokens"].append(fmean(answers.spent))
        for name, exam in (("demonstration_loss", test), ("dev_demonstration_loss", dev)):
            if shown := demonstrations(
                examinee.chat, exam.problems, Random(0), job.compute.sandbox
            ):
                reading = read(examinee.model, shown, job.compute)
                values[name].append(reading.nats / reading.tokens)
    metrics = {name: fmean(own) for name, own in values.items()}
    (job.out / "score.json").write_text(json.dumps({"version": 1, "metrics": metrics}))
    return metrics
