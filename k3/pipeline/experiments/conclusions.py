"""What a finished study shows: in the store, in MLflow, and as tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.table import Table

from k3.eval.statistics import Values
from k3.lineage.log import Log
from k3.lineage.outbox import Outbox
from k3.pipeline.experiments.design import Study, StudyKind, TrialResult, cost, finals, tuning
from k3.pipeline.report.terminal import console, table
from k3.records.manifest import Record
from k3.records.storage import Storage

# Loss against compute: L(C) = floor + excess · (C / C₀)^−exponent.


RESAMPLES = 1000
EXPONENTS = np.geomspace(0.005, 2, 1200)
PARAMETERS = 3


@dataclass(frozen=True)
class Laws:
    """Each field has the fit to the data first, and then a fit to each resample."""

    floor: Values
    excess: Values
    exponent: Values
    unit: float

    def loss(self, flops: float) -> Values:
        return np.asarray(self.floor + self.excess * (flops / self.unit) ** -self.exponent)

    def flops(self, loss: Values) -> Values:
        """Infinite for a loss that the law never reaches."""
        reached = (loss > self.floor) & (self.excess > 0)
        with np.errstate(all="ignore"):
            needed = self.unit * ((loss - self.floor) / self.excess) ** (-1 / self.exponent)
        return np.where(reached, needed, np.inf)


def fit(flops: ArrayLike, losses: ArrayLike, seed: int = 0) -> Laws:
    """Least squares, with a bootstrap of the residuals, which hold both noise and misfit."""
    compute, observed = np.asarray(flops, float), np.asarray(losses, float)
    unit, count = float(compute.min()), len(compute)
    best = _least_squares(compute, observed[None], unit)
    fitted = np.concatenate([best.loss(own) for own in compute])
    residuals = (observed - fitted) * np.sqrt(count / max(1, count - PARAMETERS))
    drawn = np.random.default_rng(seed).choice(residuals, (RESAMPLES, count))
    return _least_squares(compute, np.vstack([observed, fitted + drawn]), unit)


def _least_squares(flops: Values, losses: Values, unit: float) -> Laws:
    """losses: [fits, points]. For a given exponent the law is linear, so no start can mislead."""
    x = (flops / unit) ** -EXPONENTS[:, None]
    centred = x - x.mean(1, keepdims=True)
    excess = losses @ centred.T / (centred**2).sum(1)
    floor = losses.mean(1, keepdims=True) - excess * x.mean(1)
    # No loss is negative, so where the floor would be, the line goes through zero.
    excess = np.where(floor < 0, losses @ x.T / (x**2).sum(1), excess)
    floor = floor.clip(0)
    # At a least-squares solution, the larger this is, the smaller the error.
    explained = floor * losses.sum(1, keepdims=True) + excess * (losses @ x.T)
    rows, best = np.arange(len(losses)), explained.argmax(1)
    return Laws(floor[rows, best], excess[rows, best], EXPONENTS[best], unit)


# What a finished study shows. This is the document that `--json` prints.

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
    trials: list[TrialResult]
    tuning: list[TrialResult]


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
    kind: StudyKind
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
    size = measure(point.recipe.shape)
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


# A study's conclusions: in the store, in MLflow, and as tables.

FOLDER = "experiments"


def publish(study: Study) -> str:
    """Returns where in the store the conclusions lie."""
    found, volume, out = conclude(study), Storage(study.site.store_url), console()
    name, document = f"{FOLDER}/{study.id}.json", found.model_dump_json(indent=2)
    volume.write(name, document)
    _print(out, found)
    with Log(Outbox(volume, study.site.mlflow_uri), study.name, study.id, None) as log:
        log.tag(study=study.id, workflow=study.kind)
        log.attach("conclusions.txt", out.export_text())
        log.attach("conclusions.json", document)
    out.print(f"Every trial is in {volume.url(name)}", soft_wrap=True)
    return name


def _print(out: Console, found: Conclusions) -> None:
    seeds = len(found.rows[0].trials)
    out.print(f"\n{found.name}: on the test split, seeds: {seeds}, 95% intervals", style="bold")
    for rows in _tables(found):
        out.print(rows)
    if any(row.lr_at_edge for row in found.rows):
        out.print("* The best rate is the highest or the lowest that was tried.")
    for row in found.rows:
        if row.diverged:
            out.print(
                f"{_label(row)}: {row.diverged} of {seeds} trials diverged, and are left out."
            )


def _tables(found: Conclusions) -> Iterator[Table]:
    names = list(dict.fromkeys(name for row in found.rows for name in row.metrics))
    titles = [name.replace("_", " ") for name in names]
    heads = ("active parameters", "FLOPs", "lr", *titles)
    means = table("arm", *heads, right=heads)
    gaps = table(f"less {found.rows[0].arm}", *titles, right=titles)
    for row in found.rows:
        lr = f"{row.lr:.3g}{'*' * row.lr_at_edge}" if row.lr else ""
        own = (_around(row.metrics.get(name)) for name in names)
        means.add_row(_label(row), f"{row.active_parameters:,}", f"{row.flops:.3g}", lr, *own)
        if row.differences:
            gaps.add_row(_label(row), *(_around(row.differences.get(n), "+") for n in names))

    target = f"within {TOLERANCE:.0%}"
    laws = table("law", "floor", "exponent", "last rung, predicted", "measured", "error", target)
    for law in found.laws:
        fitted = map(_between, (law.floor, law.exponent, law.predicted))
        verdict = "yes" if law.met else "no"
        laws.add_row(law.arm, *fitted, f"{law.measured:.4g}", f"{law.error:+.1%}", verdict)
    times = table("arm", "FLOPs", f"times {found.rows[0].arm}'s for the same loss", "K3's report")
    for one in found.multipliers:
        times.add_row(one.arm, f"{one.flops:.3g}", _between(one.times), f"{one.reported} for K2")
    return (rows for rows in (means, gaps, laws, times) if rows.row_count)


def _label(row: Row) -> str:
    return row.arm if row.rung is None else f"{row.arm}, rung {row.rung}"


def _around(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    half = "" if estimate.high is None else f" ± {estimate.high - estimate.value:.3f}"
    return f"{estimate.value:{sign}.3f}{half}"


def _between(estimate: Estimate) -> str:
    return f"{estimate.value:.4g} ({estimate.low:.4g} to {estimate.high:.4g})"
