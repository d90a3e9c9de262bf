"""Scores problem by problem, with intervals; two models on the same problems compare in pairs."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from k3.records.results import Finding

RESAMPLES = 2000
Values = NDArray[np.float64]

_Z = NormalDist().inv_cdf(0.975)
_AT_ONCE = 100
_RELATIONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def share(stage: str, measure: str, outcomes: ArrayLike) -> Finding:
    """Of true outcomes, with Wilson's interval; of other rewards, with the bootstrap's.

    NaN stands for a problem that was not scored, and is left out.
    """
    (values,) = scored(outcomes)
    if not _binary(values):
        return mean(stage, measure, values, percent=is_share(values))
    n, hits = len(values), int(values.sum())
    middle, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    low = (middle - half) / (n + _Z**2) if hits else 0.0
    high = (middle + half) / (n + _Z**2) if hits < n else 1.0
    return Finding(stage, measure, hits / n, n, low, high, percent=True)


def gain(stage: str, measure: str, ours: ArrayLike, theirs: ArrayLike) -> Finding:
    """The difference of two shares of the same problems.

    True outcomes get Bonett and Price's interval. Where two models never disagree, the bootstrap
    would claim to know that they never will.
    """
    a, b = scored(ours, theirs)
    if not (_binary(a) and _binary(b)):
        return mean(stage, measure, a - b, percent=is_share(a) and is_share(b))
    n = len(a)
    won, lost = (((a > b).sum() + 1) / (n + 2), ((a < b).sum() + 1) / (n + 2))
    half = _Z * math.sqrt((won + lost - (won - lost) ** 2) / (n + 2))
    low, high = np.clip([won - lost - half, won - lost + half], -1, 1).tolist()
    return Finding(stage, measure, float((a - b).mean()), n, low, high, percent=True)


def mean(stage: str, measure: str, values: ArrayLike, *, percent: bool = False) -> Finding:
    """With a bootstrap interval."""
    column = np.asarray(values, float)
    return ratio(stage, measure, column, np.ones_like(column), percent=percent)


def ratio(
    stage: str, measure: str, top: ArrayLike, bottom: ArrayLike, *, percent: bool = False
) -> Finding:
    """Σ top / Σ bottom, resampling the pairs."""
    return bootstrap(stage, measure, lambda a, b: a / b, top, bottom, percent=percent)


def bootstrap(
    stage: str,
    measure: str,
    of_sums: Callable[..., Values],
    *columns: ArrayLike,
    percent: bool = False,
) -> Finding:
    """A function of the columns' sums, with the percentile interval over resampled rows."""
    table, rng = np.array(scored(*columns)), np.random.default_rng(0)
    if not (n := table.shape[1]):
        return Finding(stage, measure, math.nan, 0, percent=percent)
    draws = (rng.integers(n, size=(_AT_ONCE, n)) for _ in range(RESAMPLES // _AT_ONCE))
    sums = np.concatenate([table[:, rows].sum(2) for rows in draws], 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, resampled = float(of_sums(*table.sum(1))), of_sums(*sums)
    if n < 2 or not np.isfinite(value) or np.isnan(resampled).any():
        return Finding(stage, measure, value, n, percent=percent)
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest").tolist()
    return Finding(stage, measure, value, n, low, high, percent)


def with_target(finding: Finding, relation: str, bound: float) -> Finding:
    """Adds a target, which the measured value is held to."""
    target = f"{relation} {100 * bound:.3g}%" if finding.percent else f"{relation} {bound:.4g}"
    met = bool(_RELATIONS[relation](finding.value, bound)) and finding.met is not False
    return replace(finding, target=", ".join(filter(None, [finding.target, target])), met=met)


def scored(*columns: ArrayLike) -> list[Values]:
    """The columns, without the rows in which any is NaN."""
    table = np.array(columns, float)
    return list(table[:, ~np.isnan(table).any(0)])


def is_share(values: Values) -> bool:
    return not ((values < 0) | (values > 1)).any()


def _binary(values: Values) -> bool:
    return bool(len(values) and np.isin(values, (0, 1)).all())


@dataclass(frozen=True)
class Sample:
    """The score is Σ top / Σ bottom; without `bottom` it is the mean of `top`, a reward."""

    key: str
    measure: str
    top: Values
    bottom: Values | None = None
    percent: bool = False

    def finding(self, stage: str) -> Finding:
        if self.bottom is None:
            return replace(share(stage, self.measure, self.top), key=self.key)
        found = ratio(stage, self.measure, self.top, self.bottom, percent=self.percent)
        return replace(found, key=self.key)

    def less(self, other: "Sample", stage: str) -> Finding:
        if self.bottom is None or other.bottom is None:
            return replace(gain(stage, self.measure, self.top, other.top), key=self.key)
        columns = (self.top, self.bottom, other.top, other.bottom)
        found = bootstrap(
            stage, self.measure, lambda a, b, c, d: a / b - c / d, *columns, percent=self.percent
        )
        return replace(found, key=self.key)


def average(key: str, measure: str, values: Values) -> Sample:
    return Sample(key, measure, values, np.ones_like(values))


def compare(ours: Iterable[Sample], theirs: Iterable[Sample]) -> list[Finding]:
    """Each score that both models have: the first's, the second's, and their difference."""
    others, findings = {sample.key: sample for sample in theirs}, []
    for own in ours:
        findings.append(own.finding("model"))
        if other := others.get(own.key):
            findings += [other.finding("against"), own.less(other, "difference")]
    return findings
