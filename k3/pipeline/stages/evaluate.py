"""Measures every model of the run on held-out data. Each is loaded once, and plays alone.

Every rank runs all of this, on its shards and its share of each measurement.
"""

import math
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np

from k3.config.evaluate import EvaluateSettings, ModelStage
from k3.data.corpus import split_entries
from k3.envs.task import tasks_of
from k3.eval import deployment, text
from k3.eval.benchmarks import benchmark_samples
from k3.eval.environments import eval_sets
from k3.eval.evaluator import LoadedModel
from k3.eval.gains import Comparison
from k3.eval.gates import verdicts, with_targets
from k3.eval.model import Profile, profile
from k3.eval.plan import EvalPlan
from k3.eval.statistics import Values
from k3.infer.vllm import reusing_engines
from k3.model import K3, Quantization
from k3.model.device import autocast
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.budgets import result_cache
from k3.pipeline.stages.demonstrations import specimens
from k3.records.batch import Example
from k3.records.results import RESULTS_FILE, Finding, Results, metric_name
from k3.rl.budgets import measure_budgets
from k3.rl.judges import open_judge

MIXED_EXAMPLES = 32


def run(job: Job, settings: EvaluateSettings) -> Metrics:
    with reusing_engines():
        results = _Evaluation(job, settings).results()
    (job.out / RESULTS_FILE).write_bytes(results.dumps())
    values = {metric_name(f): f.value for f in results.findings if math.isfinite(f.value)}
    missed = sum(finding.met is False for finding in results.findings)
    failed = sum(not verdict.passed for verdict in results.verdicts)
    return values | {"targets_missed": missed, "gates_failed": failed}


class _Evaluation:
    def __init__(self, job: Job, settings: EvaluateSettings) -> None:
        self.job, self.settings, self.config = job, settings, settings.config
        self.plan = plan = EvalPlan.of(settings, job.parents)
        judge = settings.judge
        if judge and judge.reward_model and "judge" not in job.parents:
            job.warn("this run has no reward model, so only verifiers score")
            judge = None
        self.judge = open_judge(judge, job.compute, job.parents.get("judge"))
        self.cache = result_cache(job)
        tasks = tasks_of(settings.tasks, job.compute.sandbox)
        self.eval_sets = eval_sets(tasks, self.config.split, self.config.problems)
        count = min(self.config.draft_problems, self.config.problems)
        few = eval_sets(tasks, self.config.split, count)
        self.few = [(own, plan.efforts(domain)[-1]) for domain, own in few.items()]
        """The first problems of each environment, on which MXFP4 and the draft are measured."""
        self.temperature = 1.0 if self.config.sampled else 0.0
        """At which the draft is measured."""

        self.profiles: dict[str, Profile] = {}
        self.budgets: dict[str, Values] = {}
        self.examples: list[Example] = []
        """On which two precisions are compared."""
        self.packed: deployment.Rounding | None = None
        self.precision = Quantization()
        """The release's."""
        self.plain: dict[str, deployment.Rounding] = {}
        self.deployed: list[Finding] = []
        self.loaded = 0

    def results(self) -> Results:
        plan = self.plan
        results = self._release()
        for model in plan.scored:
            if model.name not in self.profiles:
                self._ancestor(model, self._load(model))
        findings, loads = self._pretraining()
        self.job.report(len(plan.models), len(plan.models), {})

        comparison = Comparison(plan, self.profiles, self.budgets)
        for model in plan.scored:
            comparison.add_stage(model)
        comparison.add_release()
        findings += comparison.findings
        findings += deployment.rounding_findings(self.packed, self.plain) if self.packed else []
        findings = with_targets([*findings, *self.deployed], self.config.targets)

        released = self.profiles[plan.final.name]
        shown = released.sampled or released.greedy
        return replace(
            results,
            findings=tuple(findings),
            scores=tuple(comparison.scores()),
            needle=tuple(c for h in released.haystacks for c in h.cells(comparison.release_label)),
            expert_loads=loads,
            transcripts=tuple(
                transcript
                for (domain, effort), own in shown.items()
                for transcript in own.transcripts(failure=effort == plan.efforts(domain)[-1])
            ),
            verdicts=verdicts(self.config.gates, findings),
            gains=tuple(comparison.gains),
        )

    def _load(self, model: ModelStage) -> LoadedModel:
        self.job.report(self.loaded, len(self.plan.models), {})
        self.loaded += 1
        folder, cache = self.job.parents[model.name], self.cache.of(model.name)
        return LoadedModel.load(folder, self.job.compute, self.judge, cache)

    def _release(self) -> Results:
        """Returns the parts that only the release gives."""
        plan, released = self.plan, self._load(self.plan.released)
        own = self.profiles[plan.final.name] = profile(released, plan, self.eval_sets)
        if plan.first("base"):
            own.samples.append(text.text_loss(released, text.ordinary_text(self.config)))
        is_k3 = isinstance(released.model, K3)
        if is_k3 or plan.final.kind == "quantize":
            self.examples = self._examples(released)
        mixed = self.examples[:: max(1, len(self.examples) // MIXED_EXAMPLES)]
        with autocast(self.job.compute):
            results = Results(mixes=text.depth_weights(released.model, mixed))
        if plan.final.kind == "quantize" and (
            start := self.plan.models.get(plan.final.start or "")
        ):
            self._unpacked(start, released)
        if plan.released.kind == "draft":
            unjudged, depth = replace(released, judge=None), self.settings.unroll
            plain = [
                own.greedy[few.task.domain, effort].episode(problem)
                for few, effort in self.few
                for problem in few.problems
            ]
            rows, guesses = deployment.draft_findings(
                self.few, unjudged, depth, self.temperature, plain
            )
            self.deployed += rows
            results = replace(results, acceptance=guesses)
        return results

    def _examples(self, released: LoadedModel) -> list[Example]:
        if problems := [problem for own, _ in self.few for problem in own.problems]:
            return specimens(released.chat, problems, Random(0), self.job.compute.sandbox)
        return text.text_examples(released, text.ordinary_text(self.config))

    def _unpacked(self, model: ModelStage, released: LoadedModel) -> None:
        """The model that `quantize` started from, while the packed one is still at hand."""
        plan, loaded = self.plan, self._load(model)
        with autocast(self.job.compute):
            change = deployment.logit_change(released.model, loaded.model, self.examples)
        self.deployed.append(change)
        self.precision = released.model.precision
        plainly = [self.precision] * bool(plan.first("base") and not loaded.model.precision.weights)
        self.packed, *plain = deployment.Rounding.of(
            loaded, self.examples, released.model, *plainly
        )
        if plain:
            self.plain[model.name] = plain[0]
        has_mtp = isinstance(loaded.model, K3) and loaded.model.mtp
        if plan.released.kind == "draft" and has_mtp and not plan.first("base"):
            unjudged, depth = replace(loaded, judge=None), self.settings.unroll
            self.deployed.append(
                deployment.untuned_draft(self.few, unjudged, depth, self.temperature)
            )
        if change.value == 0:
            # The two compute the same logits, so the release's answers are this model's too.
            packed = self.profiles[plan.final.name]
            self.profiles[model.name] = Profile(dict(packed.greedy), dict(packed.sampled))
        if model in plan.scored:
            self._ancestor(model, loaded)

    def _ancestor(self, model: ModelStage, loaded: LoadedModel) -> None:
        plan, own = self.plan, self.profiles.setdefault(model.name, Profile())
        with loaded.playing() as player:
            own.play(player, self.eval_sets, plan.greedy(model), plan.sampled(model))
            for domain in self._budgeted(model):
                assert self.settings.budgets
                task, problems = self.eval_sets[domain].task, self.eval_sets[domain].problems
                unjudged, seed = replace(player, judge=None), self.job.seed
                pool = measure_budgets(unjudged, task, problems, self.settings.budgets, seed)
                self.budgets[domain] = np.array([budgeted.base for budgeted in pool])
            if model.kind == "base":
                own.samples.extend(benchmark_samples(loaded, player, self.settings))
        if model.kind == "base":
            own.samples.append(text.text_loss(loaded, text.ordinary_text(self.config)))
            if self.packed and not self.plain:
                (plain,) = deployment.Rounding.of(loaded, self.examples, self.precision)
                self.plain[model.name] = plain

    def _budgeted(self, model: ModelStage) -> list[str]:
        """The domains in which a specialist that began here is held to a budget."""
        plan = self.plan
        held = (m for m in plan.scored if m.budget and plan.common_start(m) == model)
        below = (m.domain for m in held if m.domain and m.effort != plan.efforts(m.domain)[-1])
        return list(dict.fromkeys(below)) if self.config.sampled else []

    def _pretraining(self) -> tuple[list[Finding], tuple[tuple[float, ...], ...]]:
        pretrained = [model for model in self.plan.models.values() if model.kind == "pretrain"]
        if not (pretrained and self.settings.context and "data" in self.job.parents):
            return [], ()
        entries = split_entries(self.job.parents["data"], self.config.split)
        documents = list(islice(entries, self.config.documents))
        readings = text.Readings.of(self._load(pretrained[-1]), documents, self.settings.context)
        return text.pretraining_findings(readings), tuple(map(tuple, readings.loads.tolist()))
