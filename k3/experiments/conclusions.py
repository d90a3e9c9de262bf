"""What a finished study shows. This is the document that `--json` prints."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

import numpy as np

from k3.experiments.law import PARAMETERS, Laws, Values, fit
from k3.experiments.search import cost, finals, tuning
from k3.experiments.study import Kind, Result, Study
from k3.records.manifest import Record

LOSS = "bits_per_byte"
TOLERANCE = 0.03
"""How near a law must come to the rung that it has not seen."""
REPORTED_MULTIPLIER = 2.5


class Estimate(Record):
    """With its 95% interval, where there is one."""

    value: float
    low: float | None = None
    high: float | None = None


class Row(Record):
    arm: str
    rung: int | None
    parameters: int
    active_parameters: int
    flops: float
    """Counted by the learner, as a mean over the seeds."""
    lr: float | None
    lr_at_edge: bool
    """Whether the search ended with its best rate at one end of those that it tried."""
    diverged: int
    metrics: dict[str, Estimate]
    differences: dict[str, Estimate]
    """Less the first arm's, paired by seed."""
    trials: list[Result]
    tuning: list[Result]


class Law(Record):
    """Fitted without the last rung."""

    arm: str
    floor: Estimate
    exponent: Estimate
    predicted: Estimate
    measured: float
    error: float
    met: bool


class Multiplier(Record):
    """The arm's FLOPs at a rung, over those with which the first arm reaches the same loss."""

    arm: str
    flops: float
    times: Estimate
    reported: float = REPORTED_MULTIPLIER


class Conclusions(Record):
    version: Literal[1] = 1
    id: str
    kind: Kind
    name: str
    rows: list[Row]
    laws: list[Law]
    multipliers: list[Multiplier]


def conclude(study: Study) -> Conclusions:
    rows = [_row(study, index) for index in range(len(study.points))]
    ladders: dict[str, list[Row]] = {}
    for row in rows if study.kind == "scaling" else ():
        ladders.setdefault(row.arm, []).append(row)
    ladders = {arm: own for arm, own in ladders.items() if _can_fit(own)}
    first = ladders.get(rows[0].arm)
    return Conclusions(
        id=study.id,
        kind=study.kind,
        name=study.name,
        rows=rows,
        laws=[_law(own) for own in ladders.values()],
        multipliers=[m for own in list(ladders.values())[1:] if first for m in _times(first, own)],
    )


def mean(values: Sequence[float]) -> Estimate:
    """With Student's interval, which is wide for few seeds, and rightly so."""
    from scipy import stats

    value, count = fmean(values), len(values)
    if count < 2 or not math.isfinite(value):
        return Estimate(value=value)
    half = stats.t.ppf(0.975, count - 1) * stdev(values) / math.sqrt(count)
    return Estimate(value=value, low=value - half, high=value + half)


def _row(study: Study, index: int) -> Row:
    from k3.model.size import measure

    point, trials, tried = study.points[index], finals(study, index), tuning(study, index)
    first = next(i for i, other in enumerate(study.points) if other.rung == point.rung)
    sound = [trial for trial in trials if cost(point, trial) < math.inf]
    pairs = zip(trials, finals(study, first), strict=True) if first != index else ()
    paired = [(own.metrics, other.metrics) for own, other in pairs if own in sound]
    names = [name for name in (sound[0].metrics if sound else ()) if not name.startswith("dev_")]
    gaps = {name: [a[name] - b[name] for a, b in paired if name in b] for name in names}
    size = measure(point.recipe.model)
    return Row(
        arm=point.arm,
        rung=point.rung,
        parameters=size.total,
        active_parameters=size.active,
        flops=fmean(trial.flops for trial in sound or trials),
        lr=trials[0].attempt.lr,
        lr_at_edge=len(tried) > 1 and trials[0] in (tried[0], tried[-1]),
        diverged=len(trials) - len(sound),
        metrics={name: mean([trial.metrics[name] for trial in sound]) for name in names},
        differences={name: mean(own) for name, own in gaps.items() if own},
        trials=trials,
        tuning=tried,
    )


def _can_fit(ladder: Sequence[Row]) -> bool:
    return bool(ladder[-1].metrics) and sum(bool(row.metrics) for row in ladder) > PARAMETERS


def _fit(ladder: Sequence[Row], seed: int = 0) -> Laws:
    trials = [t for row in ladder for t in row.trials if math.isfinite(t.metrics.get(LOSS, np.nan))]
    return fit([t.flops for t in trials], [t.metrics[LOSS] for t in trials], seed)


def _spread(values: Values) -> Estimate:
    low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest").tolist()
    return Estimate(value=values[0], low=low, high=high)


def _law(ladder: Sequence[Row]) -> Law:
    *seen, last = ladder
    laws = _fit(seen)
    predicted, measured = _spread(laws.loss(last.flops)), last.metrics[LOSS].value
    error = predicted.value / measured - 1
    return Law(
        arm=last.arm,
        floor=_spread(laws.floor),
        exponent=_spread(laws.exponent),
        predicted=predicted,
        measured=measured,
        error=error,
        met=abs(error) <= TOLERANCE,
    )


def _times(first: Sequence[Row], other: Sequence[Row]) -> list[Multiplier]:
    """From laws through all of the rungs."""
    ours, theirs = _fit(first), _fit(other, seed=1)
    return [
        Multiplier(
            arm=row.arm,
            flops=row.flops,
            times=_spread(row.flops / ours.flops(theirs.loss(row.flops))),
        )
        for row in other
        if row.metrics
    ]
