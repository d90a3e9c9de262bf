"""Which trials come next. It depends on the results so far alone, so a study can start again."""

import math
from collections.abc import Sequence
from statistics import fmean, linear_regression

from k3.experiments.budget import pretraining_flops
from k3.experiments.study import Attempt, Point, Result, Study
from k3.stages.trial import MORE_SFT, PRETRAINING

WIDENINGS = 3
"""Rates that may be added beyond a grid whose best lies at its edge."""
PILOT_STEPS = 8


def next_attempts(study: Study) -> list[Attempt]:
    return [attempt for point in range(len(study.points)) for attempt in _wanted(study, point)]


def finals(study: Study, point: int) -> list[Result]:
    """A point's trials at its best rate, by seed."""
    best = min(tuning(study, point), key=lambda result: cost(study.points[point], result))
    own = (r for r in study.of(point) if r.attempt.lr == best.attempt.lr and not r.attempt.pilot)
    return sorted(own, key=lambda result: result.attempt.seed)


def tuning(study: Study, point: int) -> list[Result]:
    """The first seed's trials, by rate."""
    own = (r for r in study.of(point) if r.attempt.seed == 0 and not r.attempt.pilot)
    return sorted(own, key=lambda result: result.attempt.lr or 0)


def cost(point: Point, result: Result) -> float:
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


def _extrapolated(study: Study, smaller: Sequence[int], point: Point) -> float:
    """A power law through the smaller rungs' best rates: the held-out rung is never tuned."""

    def size(own: Point) -> float:
        return math.log(pretraining_flops(own.recipe, own.until))

    best = {i: lr for i in smaller if (lr := finals(study, i)[0].attempt.lr)}
    if len(best) < 2:
        return point.lr[0]
    sizes, rates = [size(study.points[i]) for i in best], [math.log(lr) for lr in best.values()]
    slope, intercept = linear_regression(sizes, rates)
    return _rounded(math.exp(intercept + slope * size(point)))


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
