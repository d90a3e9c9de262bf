"""Measures every stage on held-out data. A stage that is not among the parents is left out."""

from collections.abc import Iterator, Mapping
from random import Random

import numpy as np

from k3.config.recipe import EvaluateConfig
from k3.config.rl import BudgetsConfig
from k3.config.tasks import EFFORTS, Domain, Effort, TasksConfig
from k3.data.corpus import read_split
from k3.eval.draft import draft_findings
from k3.eval.exam import Exam, Examinee
from k3.eval.ladder import Marks, gain_kept, rl_findings, sft_findings
from k3.eval.model import exams_of
from k3.eval.pictures import picture_findings
from k3.eval.quantization import quantization_findings
from k3.eval.text import text_findings
from k3.records.finding import Finding, metric_name
from k3.records.results import RESULTS_FILE, Results
from k3.rl.budgets import measure_budgets
from k3.stages.demonstrations import demonstrations
from k3.stages.job import Job, Metrics
from k3.stages.names import SPECIALISTS, specialist_name

Factors = Mapping[Domain, Mapping[Effort, float]]
PARTS = 8


def run(
    job: Job,
    config: EvaluateConfig,
    context: int,
    budgets: BudgetsConfig,
    factors: Factors,
    unroll: int,
    tasks: TasksConfig,
) -> Metrics:
    exams, few = (exams_of(tasks, config, n) for n in (config.problems, config.draft_problems))

    def parts() -> Iterator[list[Finding]]:
        yield _pretraining(job, config, context) if {"base", "data"} <= set(job.parents) else []
        yield from _post_training(job, exams, config, budgets, factors)
        packed, unpacked = _load(job, "model"), _load(job, "unpacked")
        examples = demonstrations(packed.chat, [p for e in few for p in e.problems], Random(0))
        yield quantization_findings(packed.model, unpacked.model, examples, job.compute)
        yield draft_findings(few, packed, unpacked, unroll)

    findings = []
    for done, part in enumerate(parts(), 1):
        findings += part
        job.report(done, PARTS, {})
    (job.out / RESULTS_FILE).write_bytes(Results(tuple(findings)).dumps())
    missed = sum(finding.met is False for finding in findings)
    return {metric_name(f): f.value for f in findings} | {"targets_missed": missed}


def _load(job: Job, role: str) -> Examinee:
    return Examinee.load(job.parents[role], job.compute)


def _pretraining(job: Job, config: EvaluateConfig, context: int) -> list[Finding]:
    base, documents = _load(job, "base"), read_split(job.parents["data"], config.split)
    documents = documents[: config.documents]
    return text_findings(base.model, base.chat.tokenizer, documents, context, job.compute)


def _post_training(
    job: Job, exams: list[Exam], config: EvaluateConfig, budgets: BudgetsConfig, factors: Factors
) -> Iterator[list[Finding]]:
    sft, specialists = [], []
    if "sft" in job.parents:
        start = _load(job, "sft").player()
        sft = [Marks.of(exam, dict.fromkeys(EFFORTS, start)) for exam in exams]
        yield sft_findings(sft)
    if sft and set(SPECIALISTS) <= set(job.parents):
        for exam, before in zip(exams, sft, strict=True):
            domain = exam.task.domain
            players = {e: _load(job, specialist_name(domain, e)).player() for e in EFFORTS}
            specialists.append(Marks.of(exam, players))
            measured = measure_budgets(start, exam.task, exam.problems, budgets, job.seed)
            base = np.array([b.base for b in measured])
            limits = {effort: factor * base for effort, factor in factors[domain].items()}
            yield rl_findings(before, specialists[-1], limits)

    player = _load(job, "model").player()
    student = [Marks.of(exam, dict.fromkeys(EFFORTS, player)) for exam in exams]
    findings = [gain_kept(sft, specialists, student)] if specialists else []
    for exam, marks in zip(exams, student, strict=True):
        findings += marks.success("distill") + marks.lengths("distill")
        findings += picture_findings("distill", player, exam.task, config.split, config.problems)
    yield findings
