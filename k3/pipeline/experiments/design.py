"""An experiment under way: its points at equal compute, which trials come next, and their runs."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import reduce
from itertools import product
from pathlib import Path
from statistics import fmean, linear_regression
from typing import Any, Literal, Self

from k3.config import load_recipe, load_site
from k3.config.document import Origin, parse
from k3.config.experiment import ExperimentFile, Measures, Rates, Rung, Trial
from k3.config.inputs import require_plug_ins
from k3.config.load import suggest
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.config.supervised import SFTConfig
from k3.errors import Diverged, UserError
from k3.local import ON_CLUSTER
from k3.pipeline.checks import begin, end
from k3.pipeline.graph import more_sft
from k3.pipeline.keys import admit_code, bundled
from k3.pipeline.planning import cached, check_tasks, with_base_found
from k3.pipeline.progress import Progress
from k3.pipeline.run import Plan, Run
from k3.pipeline.runner import run_stage
from k3.pipeline.trial import (
    MORE_SFT,
    PRETRAINING,
    SCORE,
    measurable,
    specialist,
    trial_steps,
    varied_stages,
)
from k3.records.manifest import Identity, Manifest, Outcome, Record
from k3.records.storage import digest

# What pretraining will spend, counted as the learner counts it, and how to spend a given sum.


def pretraining_flops(recipe: Recipe, until: str) -> float:
    from k3.model.size import measure  # Workflows compile without torch.

    assert recipe.model and recipe.pretrain
    size, config = measure(recipe.model), recipe.pretrain
    return sum(
        phase.steps
        * (config.batch_tokens // phase.context * phase.context + phase.drill_tokens)
        * size.flops_per_token(phase.context)
        for phase in config.phases[: PRETRAINING.index(until) + 1]
    )


def spending(recipe: Recipe, until: str, flops: float) -> Recipe:
    """With the phases up to `until` stretched alike."""
    assert recipe.pretrain
    factor, last = flops / pretraining_flops(recipe, until), PRETRAINING.index(until)
    phases = tuple(
        p.model_copy(update={"steps": max(1, round(p.steps * factor))}) if i <= last else p
        for i, p in enumerate(recipe.pretrain.phases)
    )
    pretrain = recipe.pretrain.model_copy(update={"phases": phases})
    return recipe.model_copy(update={"pretrain": pretrain})


# An experiment under way: the value that passes from one wave of trials to the next.

StudyKind = Literal["sweep", "ablate", "scaling"]


class ArmPoint(Record):
    """One arm at one size."""

    arm: str
    rung: int | None = None
    recipe: Recipe
    until: str
    lr: Rates = ()
    rounded: bool = False


class Attempt(Record):
    """One trial of a point."""

    point: int
    seed: int = 0
    lr: float | None = None
    steps: int | None = None
    """Of `more-sft`."""
    pilot: bool = False
    """It only finds out what a step costs."""


class TrialResult(Record):
    attempt: Attempt
    model: str | None = None
    """The artifact's address; None, and no metrics, if training diverged."""
    flops: float = 0.0
    metrics: dict[str, float] = {}


class Study(Record):
    id: str
    kind: StudyKind
    name: str
    site: Site
    site_name: str
    points: tuple[ArmPoint, ...]
    seeds: int
    seeds_from: str
    measures: Measures
    results: tuple[TrialResult, ...] = ()

    def of(self, point: int) -> list[TrialResult]:
        return [result for result in self.results if result.attempt.point == point]

    def holds_out(self, point: ArmPoint) -> bool:
        return point.rung is not None and point.rung == self.points[-1].rung

    def after(self, results: list[TrialResult]) -> Self:
        return self.model_copy(update={"results": (*self.results, *results)})


# Which trials come next. It depends on the results so far alone, so a study can start again.

WIDENINGS = 3
"""Rates that may be added beyond a grid whose best lies at its edge."""
PILOT_STEPS = 8


def next_attempts(study: Study) -> list[Attempt]:
    return [attempt for point in range(len(study.points)) for attempt in _wanted(study, point)]


def finals(study: Study, point: int) -> list[TrialResult]:
    """A point's trials at its best rate, by seed."""
    best = min(tuning(study, point), key=lambda result: cost(study.points[point], result))
    own = (r for r in study.of(point) if r.attempt.lr == best.attempt.lr and not r.attempt.pilot)
    return sorted(own, key=lambda result: result.attempt.seed)


def tuning(study: Study, point: int) -> list[TrialResult]:
    """The first seed's trials, by rate."""
    own = (r for r in study.of(point) if r.attempt.seed == 0 and not r.attempt.pilot)
    return sorted(own, key=lambda result: result.attempt.lr or 0)


def cost(point: ArmPoint, result: TrialResult) -> float:
    """What tuning lowers. It reads the development split, and the tables show the test split."""
    if not result.metrics:
        return math.inf
    if point.until in PRETRAINING:
        value = result.metrics["dev_bits_per_byte"]
    elif point.until == "sft" and "dev_demonstration_loss" in result.metrics:
        value = result.metrics["dev_demonstration_loss"]
    else:
        value = -result.metrics["dev_success"]
    return value if math.isfinite(value) else math.inf


def _wanted(study: Study, index: int) -> list[Attempt]:
    point, steps, rates = study.points[index], None, study.points[index].lr
    if point.until == MORE_SFT:
        pilot = next((r for r in study.of(index) if r.attempt.pilot), None)
        if pilot is None:
            return [
                Attempt(point=index, lr=min(rates, default=None), steps=PILOT_STEPS, pilot=True)
            ]
        if not _is_done(study, 0):
            return []
        spent = fmean(result.flops for result in finals(study, 0))
        steps = max(1, round(PILOT_STEPS * spent / pilot.flops)) if pilot.flops else PILOT_STEPS
    if study.holds_out(point) and len(rates) > 1:
        smaller = [i for i, p in enumerate(study.points[:index]) if p.arm == point.arm]
        if not all(_is_done(study, i) for i in smaller):
            return []
        rates = (_extrapolated(study, smaller, point),)

    tried = tuning(study, index)
    if not tried:
        return [Attempt(point=index, lr=lr, steps=steps) for lr in rates or [None]]
    kept = finals(study, index)
    if len(rates) > 1 and len(tried) < len(rates) + WIDENINGS:
        best = kept[0].attempt.lr or 0
        if kept[0] is tried[0]:
            return [Attempt(point=index, lr=_rounded(best * rates[0] / rates[1]), steps=steps)]
        if kept[0] is tried[-1]:
            return [Attempt(point=index, lr=_rounded(best * rates[-1] / rates[-2]), steps=steps)]
    seeds = range(len(kept), study.seeds)
    return [kept[0].attempt.model_copy(update={"seed": seed}) for seed in seeds]


def _is_done(study: Study, index: int) -> bool:
    return bool(tuning(study, index)) and not _wanted(study, index)


def _extrapolated(study: Study, smaller: Sequence[int], point: ArmPoint) -> float:
    """A power law through the smaller rungs' best rates: the held-out rung is never tuned."""

    def size(own: ArmPoint) -> float:
        return math.log(pretraining_flops(own.recipe, own.until))

    best = {i: lr for i in smaller if (lr := finals(study, i)[0].attempt.lr)}
    if len(best) < 2:
        return point.lr[0]
    sizes, rates = [size(study.points[i]) for i in best], [math.log(lr) for lr in best.values()]
    slope, intercept = linear_regression(sizes, rates)
    return _rounded(math.exp(intercept + slope * size(point)))


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")


# From an attempt to a run, and from the run to a result.


def lr_key(recipe: Recipe, until: str) -> str | None:
    """The recipe's key that tuning sets. `more-sft` sets it in a copy of the `sft` section."""
    if own := specialist(recipe, until):
        return ".".join(filter(None, ("rl", own.domain, own.effort, "lr")))
    sections = dict.fromkeys(PRETRAINING, "pretrain") | {MORE_SFT: "sft"}
    section = until if until in ("sft", "dpo", "distill") else sections.get(until)
    return section and f"{section}.optimizer.lr"


def checked(study: Study) -> Study:
    """So that a mistake in the last arm does not show only after the others have trained."""
    for recipe in (point.recipe for point in study.points):
        require_plug_ins(recipe)
        check_tasks(recipe, study.site, vision=bool(recipe.model and recipe.model.vision))
    if other := study.measures.other_text:
        from k3.data.read.documents import read_documents  # Its readers take long to import.

        if not read_documents(other):
            raise UserError(f"measures.other_text: {other} holds no text")
    if ON_CLUSTER:
        points = (p.model_copy(update={"recipe": bundled(p.recipe)}) for p in study.points)
        return study.model_copy(update={"points": tuple(points)})
    return study


def next_wave(study: Study) -> tuple[Study, list[tuple[Attempt, Plan]]]:
    """The study with all that the store already answers, and the trials that must run now."""
    known: dict[str, Identity] = {}
    while attempts := next_attempts(study):
        wave, found = [], []
        for attempt in attempts:
            plan = plan_trial(study, attempt, known)
            if SCORE in (stored := cached(plan)):
                found.append(_result(attempt, plan, stored))
            else:
                wave.append((attempt, plan))
        if not found:
            return study, wave
        study = study.after(found)
    return study, []


def plan_trial(study: Study, attempt: Attempt, known: dict[str, Identity]) -> Plan:
    """`known` spares hashing the corpus and the source again for every trial."""
    point, site = study.points[attempt.point], study.site
    admit_code(point.recipe)
    recipe, given = with_base_found(point.recipe, site)
    tuned = _at_rate(recipe, point.until, attempt.lr)
    control = _more_sft(study, tuned, attempt.steps) if attempt.steps else None
    trial = Trial(
        until=point.until,
        seed=attempt.seed,
        seeds_from=study.seeds_from,
        measures=study.measures,
        like=study.points[0].until,
        rounded=point.rounded,
        more_sft=control,
    )
    recipe, wanted = recipe if control else tuned, {}
    for name, step in trial_steps(recipe, trial, site.compute.precision).items():
        if name not in given:
            key = digest([name, step.config, step.seed, step.layers])
            wanted[name] = known[key] = known.get(key) or step.identity()
    return Plan(recipe=recipe, site=site, wanted=wanted, given=given, trial=trial)


def _at_rate(recipe: Recipe, until: str, lr: float | None) -> Recipe:
    if lr is None or not (key := lr_key(recipe, until)):
        return recipe
    *path, last = key.split(".")
    document: Any = recipe.model_dump()
    reduce(lambda section, step: section.setdefault(step, {}), path, document)[last] = lr
    return Recipe.model_validate(document)


def _more_sft(study: Study, recipe: Recipe, steps: int) -> SFTConfig:
    """On the first arm's domain."""
    own = specialist(study.points[0].recipe, study.points[0].until)
    assert own and recipe.sft
    return more_sft(recipe.sft, own.domain, steps)


def open_trial(study: Study, attempt: Attempt, plan: Plan) -> Run:
    point = study.points[attempt.point]
    labels = {"arm": point.arm, "rung": point.rung, "lr": attempt.lr, "seed": attempt.seed}
    labels = {name: value for name, value in labels.items() if value is not None}
    Progress("trial").say(", ".join(f"{name} {value}" for name, value in labels.items()))
    run = begin(plan, study.site_name)
    log = run.log()
    log.tag(study=study.id, **labels)
    log.flush()
    return reduce(run_stage, plan.given, run)


def advance(run: Run, stage: str) -> Run:
    """A rate at which training diverges is a finding, so it ends its trial and not the study."""
    try:
        return run_stage(run, stage)
    except Diverged as error:
        Progress(stage).say(str(error).partition(";")[0])
        wanted = {name: own for name, own in run.plan.wanted.items() if name in run.outcomes}
        return run.model_copy(update={"plan": run.plan.model_copy(update={"wanted": wanted})})


def close_trial(attempt: Attempt, run: Run) -> TrialResult:
    end(run)
    return _result(attempt, run.plan, run.outcomes)


def _result(attempt: Attempt, plan: Plan, made: Mapping[str, Manifest | Outcome]) -> TrialResult:
    assert plan.recipe and plan.trial
    if SCORE not in made:
        return TrialResult(attempt=attempt)
    varied = varied_stages(plan.recipe, plan.trial.seeds_from)
    return TrialResult(
        attempt=attempt,
        model=made[plan.trial.until].address,
        flops=sum(made[name].metrics.get("flops", 0) for name in varied if name in made),
        metrics=made[SCORE].metrics,
    )


# Checks a request whole, and lays out its points, before any work starts.

MOST_TRIALS = 1000
FEWEST_RUNGS = 4
"""Three for the law's three parameters, and one to predict."""


def sweep(
    recipe: str,
    over: Sequence[str],
    sets: Sequence[str],
    site: str,
    *,
    until: str,
    seeds: int,
    seeds_from: str,
) -> Study:
    """Every combination of the values, each as it is: nothing is tuned or made equal."""
    base, axes = load_recipe(recipe, sets), [_axis(text) for text in over]
    if not 1 <= seeds * math.prod(map(len, axes)) <= MOST_TRIALS:
        raise UserError(f"--over and --seeds must make from 1 to {MOST_TRIALS} trials")
    keys = [axis[0].partition("=")[0] for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise UserError(f"--over names `{twice}` twice; give all of its values at once")
    points = [
        ArmPoint(
            arm=" ".join(own) or base.name, recipe=load_recipe(recipe, [*sets, *own]), until=until
        )
        for own in product(*axes)
    ]
    if cause := _unknown(until, measurable(base, controls=False)):
        raise UserError(f"--until {cause}")
    if cause := _unseeded(points, seeds_from):
        raise UserError(f"--seeds-from {cause}")
    return _study("sweep", base.name, site, points, seeds, seeds_from, Measures())


def _axis(text: str) -> list[str]:
    """`key=a,b` as `key=a` and `key=b`. A comma within brackets or quotes parts nothing."""
    key, _, values = text.partition("=")
    origin = Origin(f"--over {text}", Path(), layer=1)
    listed = parse(f"[{values}]", origin).plain()
    if not key.strip() or not isinstance(listed, list) or not listed:
        raise origin.error("expected KEY=VALUE,VALUE, such as sft.optimizer.lr=1e-3,3e-3")
    spelt = (json.dumps(value, ensure_ascii=False) for value in listed)
    return [f"{key.strip()}={value}" for value in dict.fromkeys(spelt)]


def comparison(kind: StudyKind, name_or_path: str, sets: Sequence[str], site: str) -> Study:
    """Of an experiment's arms, at equal compute: at one size, or for `scaling` at each rung."""
    document = ExperimentFile(name_or_path, sets)
    experiment, points = document.experiment, list[ArmPoint]()
    _check_stages(kind, document)
    rungs: dict[int | None, Rung] = dict(enumerate(experiment.rungs)) or {None: Rung()}
    spent = []
    for number, rung in rungs.items():
        flops = rung.flops or experiment.flops
        for name, arm in experiment.arms.items():
            recipe, until = document.recipe(name, number), arm.until or experiment.until
            if until in PRETRAINING:
                flops = flops or pretraining_flops(recipe, until)
                recipe = spending(recipe, until, flops)
            rates = next(lr for lr in (arm.lr, rung.lr, experiment.lr) if lr is not None)
            rates = tuple(sorted(set(rates))) if lr_key(recipe, until) else ()
            points.append(
                ArmPoint(
                    arm=name, rung=number, recipe=recipe, until=until, lr=rates, rounded=arm.rounded
                )
            )
        spent.append(flops or 0)
    if spent != sorted(set(spent)):
        raise document.at("rungs").origin.error("each rung must spend more FLOPs than the last")
    if sum(len(p.lr) + experiment.seeds for p in points) > MOST_TRIALS:
        raise document.at("seeds").origin.error(f"this makes more than {MOST_TRIALS} trials")
    if cause := _unseeded(points, experiment.seeds_from):
        raise document.at("seeds_from").origin.error(f"`seeds_from` {cause}")
    e = experiment
    return _study(kind, e.name, site, points, e.seeds, e.seeds_from, e.measures)


def _check_stages(kind: StudyKind, document: ExperimentFile) -> None:
    experiment = document.experiment
    if kind == "scaling" and len(experiment.rungs) < FEWEST_RUNGS:
        cause = f"scaling needs at least {FEWEST_RUNGS} `rungs`: three to fit and one to predict"
        raise document.at("rungs").origin.error(cause)
    if kind == "ablate" and experiment.rungs:
        raise document.at("rungs").origin.error("an experiment with `rungs` is for `k3 scaling`")
    first = ""
    for name, arm in experiment.arms.items():
        until = arm.until or experiment.until
        origin = (document.at("arms", name, "until") if arm.until else document.at("until")).origin
        first = first or until
        recipe = document.recipe(name, 0 if experiment.rungs else None)
        known = [s for s in measurable(recipe) if kind != "scaling" or s in PRETRAINING]
        if unknown := _unknown(until, known):
            raise origin.error(f"`until` {unknown}")
        if (until in PRETRAINING) != (first in PRETRAINING):
            raise origin.error(f"{until} and {first} are not measured alike")
        own = specialist(recipe, first)
        if until == MORE_SFT and not (own and own.effort in ("max", None)):
            raise origin.error(
                f"{MORE_SFT} spends what the first arm spends, so that must be a `max` specialist"
            )
    if experiment.flops and first not in PRETRAINING:
        raise document.at("flops").origin.error(f"`flops` is for pretraining, not for {first}")


def _unknown(stage: str, known: Sequence[str]) -> str | None:
    return None if stage in known else f"cannot be `{stage}`; {suggest(stage, known)}"


def _unseeded(points: Sequence[ArmPoint], seeds_from: str) -> str | None:
    """Seeds that start after the first arm's stage would give the same model again and again."""
    order = varied_stages(points[0].recipe)
    return _unknown(seeds_from, order[: order.index(points[0].until) + 1])


def _study(
    kind: StudyKind,
    name: str,
    site: str,
    points: Sequence[ArmPoint],
    seeds: int,
    seeds_from: str,
    measures: Measures,
) -> Study:
    return Study(
        id=datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f"),
        kind=kind,
        name=name,
        site=load_site(site),
        site_name=site,
        points=tuple(points),
        seeds=seeds,
        seeds_from=seeds_from,
        measures=measures,
    )
