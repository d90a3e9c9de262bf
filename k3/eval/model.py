"""One model on its own."""

from pathlib import Path

from k3.config.compute import Compute
from k3.config.recipe import EvaluateConfig
from k3.config.tasks import EFFORTS, TasksConfig
from k3.envs import check
from k3.envs.task import tasks_of
from k3.eval.exam import Exam, Examinee
from k3.eval.intervals import mean, share
from k3.eval.ladder import Marks
from k3.eval.pictures import picture_findings
from k3.records.finding import Finding

STAGE = "model"


def exams_of(tasks: TasksConfig, config: EvaluateConfig, count: int) -> list[Exam]:
    return [Exam(task, task.distinct(config.split, count)) for task in tasks_of(tasks)]


def evaluate_model(
    folder: Path, tasks: TasksConfig, config: EvaluateConfig, compute: Compute
) -> list[Finding]:
    examinee = Examinee.load(folder, compute)
    check(tasks, vision=examinee.model.config.vision is not None)
    player, findings = examinee.player(), []
    for exam in exams_of(tasks, config, config.problems):
        marks = Marks.of(exam, dict.fromkeys(EFFORTS, player))
        for effort, answers in marks.sampled.items():
            findings += [
                share(STAGE, f"{marks.domain}: success at {effort}", answers.success),
                mean(STAGE, f"{marks.domain}: tokens at {effort}", answers.spent),
            ]
        findings.append(marks.success(STAGE)[1])
        findings += picture_findings(STAGE, player, exam.task, config.split, config.problems)
    return findings
