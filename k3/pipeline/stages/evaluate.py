"""Measures every stage on held-out data. A stage that is not among the parents is left out."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from random import Random

import numpy as np

from k3.config.evaluate import EvaluateConfig
from k3.config.rl import BudgetsConfig, JudgeConfig
from k3.config.tasks import DOMAINS, EFFORTS, Domain, Effort, TasksConfig
from k3.data.corpus import split_entries
from k3.eval.deployment import draft_findings, quantization_findings
from k3.eval.environments import (
    DomainScores,
    eval_sets,
    gain_kept,
    rl_findings,
    scores,
    sft_findings,
    transcripts,
    with_targets,
)
from k3.eval.evaluator import EvalSet, LoadedModel
from k3.eval.gates import verdicts
from k3.eval.model import profile
from k3.eval.text import Readings, depth_weights, pretraining_findings
from k3.pipeline.graph import SPECIALISTS, specialist_name
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.demonstrations import specimens
from k3.records.results import RESULTS_FILE, Finding, Results, metric_name
from k3.rl.budgets import measure_budgets
from k3.rl.judges import open_judge

Factors = Mapping[Domain, Mapping[Effort, float]]
Load = Callable[[str], LoadedModel]
MIXED_EXAMPLES = 32


def run(
    job: Job,
    config: EvaluateConfig,
    context: int,
    budgets: BudgetsConfig,
    factors: Factors,
    unroll: int,
    tasks: TasksConfig,
    judge: JudgeConfig | None,
) -> Metrics:
    if judge and judge.reward_model and "judge" not in job.parents:
        logging.getLogger(__name__).warning("this run has no reward model, so only verifiers score")
        judge = None
    opened, loaded = open_judge(judge, job.compute, job.parents.get("judge")), count()
    models = len(job.parents.keys() - {"data", "judge"})

    def load(role: str) -> LoadedModel:
        job.report(next(loaded), models, {})
        return LoadedModel.load(job.parents[role], job.compute, opened)

    exams, few = (eval_sets(tasks, config, n) for n in (config.problems, config.draft_problems))
    findings, loads = _pretraining(job, load, config, context)
    sft, specialists, taught = _teachers(job, load, exams, budgets, factors)
    findings += taught

    packed = load("model")
    released = profile(packed, tasks, config)
    student = [marks for _, marks in released.marked]
    findings += [gain_kept(sft, specialists, student)] if specialists else []
    findings += with_targets([sample.finding("distill") for sample in released.samples])

    unpacked, problems = load("unpacked"), [p for exam in few for p in exam.problems]
    examples = specimens(packed.chat, problems, Random(0), job.compute.sandbox)
    findings += quantization_findings(packed.model, unpacked.model, examples, job.compute)
    unjudged = replace(packed, judge=None), replace(unpacked, judge=None)
    drafting, acceptance = draft_findings(few, *unjudged, unroll)
    findings += drafting
    job.report(models, models, {})

    mixed = examples[:: max(1, len(examples) // MIXED_EXAMPLES)]
    results = Results(
        findings=tuple(findings),
        scores=(
            *scores("sft", sft),
            *scores("specialist", specialists),
            *scores("student", student),
        ),
        needle=tuple(cell for length in released.haystacks for cell in length.cells("distill")),
        acceptance=acceptance,
        mixes=depth_weights(packed.model, mixed),
        expert_loads=loads,
        transcripts=tuple(t for marked in released.marked for t in transcripts(*marked)),
        verdicts=verdicts(config.gates, findings),
    )
    (job.out / RESULTS_FILE).write_bytes(results.dumps())
    return _metrics(results)


def _metrics(results: Results) -> Metrics:
    failed = [verdict.gate for verdict in results.verdicts if not verdict.passed]
    if failed:
        logging.getLogger(__name__).warning("gates failed: %s", "; ".join(failed))
    missed = sum(finding.met is False for finding in results.findings)
    values = {metric_name(f): f.value for f in results.findings if math.isfinite(f.value)}
    return values | {"targets_missed": missed, "gates_failed": len(failed)}


def _pretraining(
    job: Job, load: Load, config: EvaluateConfig, context: int
) -> tuple[list[Finding], tuple[tuple[float, ...], ...]]:
    if not {"base", "data"} <= job.parents.keys():
        return [], ()
    documents = list(islice(split_entries(job.parents["data"], config.split), config.documents))
    readings = Readings.of(load("base"), documents, context)
    return pretraining_findings(readings), tuple(map(tuple, readings.loads.tolist()))


def _teachers(
    job: Job, load: Load, exams: Sequence[EvalSet], budgets: BudgetsConfig, factors: Factors
) -> tuple[list[DomainScores], list[DomainScores], list[Finding]]:
    """The SFT model's marks, the specialists', and what they show. One model plays at a time."""
    if "sft" not in job.parents:
        return [], [], []
    with load("sft").playing() as start:
        sft = [DomainScores.of(exam, start) for exam in exams]
        if not SPECIALISTS.keys() <= job.parents.keys():
            return sft, [], sft_findings(sft)
        unjudged = replace(start, judge=None)
        pools = [measure_budgets(unjudged, e.task, e.problems, budgets, job.seed) for e in exams]
    specialists, findings = [_specialists(load, exam) for exam in exams], sft_findings(sft)
    for domain, before, after, pool in zip(DOMAINS, sft, specialists, pools, strict=True):
        base = np.array([budgeted.base for budgeted in pool])
        findings += rl_findings(before, after, {e: f * base for e, f in factors[domain].items()})
    return sft, specialists, findings


def _specialists(load: Load, exam: EvalSet) -> DomainScores:
    domain, sampled = exam.task.domain, {}
    for effort in EFFORTS:
        with load(specialist_name(domain, effort)).playing() as player:
            sampled[effort] = exam.sit(player, effort)
            if effort == "max":
                greedy = exam.sit(player, temperature=0)
    return DomainScores(domain, sampled, greedy)
