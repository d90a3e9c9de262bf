"""A run's models against each other, problem by problem: what each stage gained, and kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from k3.config.evaluate import ModelStage
from k3.config.tasks import Effort
from k3.eval.environments import DomainScores, at, repeated
from k3.eval.model import Profile
from k3.eval.plan import REPEATS, TEXT_LOSS, EvalPlan, sampled_name
from k3.eval.statistics import Sample, Values, bootstrap, ratio, scored
from k3.records.results import Finding, Gain, Score, Subject


@dataclass(frozen=True)
class Comparison:
    plan: EvalPlan
    profiles: Mapping[str, Profile]
    """By stage."""
    budgets: Mapping[str, Values]
    """By domain, each problem's base budget."""
    findings: list[Finding] = field(default_factory=list)
    gains: list[Gain] = field(default_factory=list)

    @property
    def release_label(self) -> str:
        """K3's own release is its student, to the last logit, and its rows bear that name."""
        is_k3s = self.plan.first("distill") and not self.plan.first("base")
        return "distill" if is_k3s else "release"

    def add_stage(self, model: ModelStage) -> None:
        plan, own = self.plan, self.profiles[model.name]
        if sampled := [own.sampled[c] for c in plan.concerns(model).items() if plan.sampled(model)]:
            parsed = np.array([p for each in sampled for p in each.answers.parsed], float)
            whose = f"{model.domain}{at(model.effort)}: " if model.domain else ""
            self._add(model, Sample("parsed", f"{whose}replies that parse", parsed))
        for cell in plan.concerns(model).items():
            for sample in _figures(own.sampled.get(cell) if sampled else None, own.greedy[cell]):
                self._add(model, sample)
            for other, verb in ((plan.start(model), "gain"), (plan.control(model), "lead")):
                if other:
                    self._compare(model, other, verb, cell)
            if sampled and model.kind == "specialist":
                self._add_sampled_gain(model, own.sampled[cell])
        if model.kind in ("distill", "average"):
            self._add_kept(model)

    def add_release(self) -> None:
        """Its own scores, and those that its origin has too, in pairs."""
        plan, label = self.plan, self.release_label
        own = self.profiles[plan.final.name].samples
        self.findings.extend(sample.finding(label) for sample in own)
        if not (origin := plan.origin):
            return
        earlier = self.profiles[origin.name]
        greedy = [earlier.greedy[cell] for cell in plan.concerns(origin).items()]
        others = [*([repeated(greedy)] if greedy else ()), *earlier.samples]
        for sample in others:
            self._add(origin, sample)
        ours = {sample.key: sample for sample in own}
        for before in (*(each.success() for each in greedy), *others):
            after, parts = ours[before.key], before.key.split("/")
            name = parts[1] if len(parts) > 1 else parts[0].replace("_", " ")
            found = _growth(after, before) if before.key == TEXT_LOSS else after.less(before, "")
            measure = f"{after.measure}, release against {_title(origin)}"
            found = replace(found, stage=label, measure=measure, key=f"gain/{after.key}")
            is_cost = before.key == REPEATS or not (before.bottom is None or before.percent)
            gained = _gain("release", origin.name, name, before, after, found)
            self.findings.append(found)
            self.gains.append(replace(gained, lower_is_better=is_cost))

    def scores(self) -> Iterator[Score]:
        """Of the domains that have efforts, for the charts of success against tokens."""
        plan = self.plan
        for (domain, effort), own in self.profiles[plan.final.name].sampled.items():
            teacher = plan.specialist(domain, effort)
            start = plan.common_start(teacher) if teacher else plan.origin
            subjects: dict[Subject, ModelStage | None] = {
                "sft": start,
                "specialist": teacher,
                "student": plan.final,
            }
            for subject, model in subjects.items():
                if model and effort:
                    own = self.profiles[model.name].sampled[domain, effort]
                    figures = own.success().finding(subject), own.tokens().finding(subject)
                    yield Score(subject, domain, effort, *figures)

    def _add(self, model: ModelStage, score: Sample | Finding) -> Finding:
        label = "rl" if model.kind == "specialist" else model.name
        finding = score.finding(label) if isinstance(score, Sample) else score
        finding = replace(finding, stage=label, key=f"{model.name}/{finding.key}")
        if label == self.release_label and isinstance(score, Sample):
            finding = replace(finding, measure=f"{finding.measure}, as trained")
        self.findings.append(finding)
        return finding

    def _compare(
        self, model: ModelStage, other: ModelStage, verb: str, cell: tuple[str, Effort | None]
    ) -> None:
        after, before = (self.profiles[m.name].greedy[cell].success() for m in (model, other))
        measure = f"{cell[0]}: greedy {verb} over {_title(other)}{at(cell[1])}"
        found = replace(after.less(before, ""), key=f"{verb}/{after.key}", measure=measure)
        gained = _gain(model.name, other.name, cell[0], before, after, self._add(model, found))
        self.gains.append(replace(gained, control=verb == "lead"))

    def _add_sampled_gain(self, specialist: ModelStage, own: DomainScores) -> None:
        """Its start is asked for the same effort. Below the top one, only brief replies count."""
        if not (start := self.plan.common_start(specialist)):
            return
        domain, effort = own.domain, own.effort
        both = own, self.profiles[start.name].sampled[domain, effort]
        if effort == self.plan.efforts(domain)[-1]:
            after, before = (each.success() for each in both)
            measure = f"{domain}: gain over {_title(start)}{at(effort)}"
        elif specialist.budget:
            limits = specialist.budget * self.budgets[domain]
            key = f"in_budget/{domain}/{sampled_name(effort)}"
            name = f"{domain}: success within {effort}'s budget"
            after, before = (
                Sample(key, name, each.answers.success * (each.answers.spent <= limits))
                for each in both
            )
            self._add(specialist, after)
            measure = f"{name}, gain over {_title(start)}"
        else:
            return
        found = after.less(before, "")
        self._add(specialist, replace(found, key=f"gain/{after.key}", measure=measure))

    def _add_kept(self, student: ModelStage) -> None:
        """The student's gain as a share of each specialist's; and sampled, over all domains."""
        pooled = []
        for domain, effort in self.plan.concerns(student).items():
            teacher = self.plan.specialist(domain, effort)
            if not (teacher and (start := self.plan.common_start(teacher))):
                continue
            three = [self.profiles[model.name] for model in (start, teacher, student)]
            greedy = (each.greedy[domain, effort].answers.success for each in three)
            measure = f"{domain}: share of the specialist's greedy gain kept"
            self._add(student, gain_kept(f"kept/{domain}", measure, *greedy))
            if self.plan.sampled(student):
                rewards = np.array([each.sampled[domain, effort].answers.success for each in three])
                pooled.append(rewards / rewards.shape[1])
        if pooled:
            top = " ".join(sorted({e for e in self.plan.concerns(student).values() if e}))
            measure = f"share of the {top} specialists' gain kept".replace("  ", " ")
            self._add(student, gain_kept("kept", measure, *np.concatenate(pooled, 1)))


def gain_kept(key: str, measure: str, start: Values, teacher: Values, student: Values) -> Finding:
    kept, taught = scored(student - start, teacher - start)
    if taught.sum() <= 0:
        return Finding("", f"{measure} (they gained nothing)", 0, len(kept), percent=True, key=key)
    return replace(ratio("", measure, kept, taught, percent=True), key=key)


def _figures(sampled: DomainScores | None, greedy: DomainScores) -> list[Sample]:
    return [*((sampled.success(), sampled.tokens()) if sampled else ()), greedy.success()]


def _growth(after: Sample, before: Sample) -> Finding:
    """As a share of `before`, on the same tokens."""
    return bootstrap("", "", lambda a, b: a / b - 1, after.top, before.top, percent=True)


def _gain(stage: str, over: str, name: str, before: Sample, after: Sample, found: Finding) -> Gain:
    ends = before.finding(over), after.finding(stage)
    # Rewards of any size may chance to lie from 0 to 1 on one side only.
    percent = all(end.percent for end in ends)
    start, end = (replace(end, percent=percent) for end in ends)
    return Gain(stage, over, name, start, end, found)


def _title(model: ModelStage) -> str:
    return "SFT" if model.name == "sft" else model.name
