"""Findings from samples."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from k3.records.finding import Finding

RESAMPLES = 2000
Values = NDArray[np.float64]

_RELATIONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def share(stage: str, measure: str, outcomes: ArrayLike) -> Finding:
    """Of true outcomes, with Wilson's interval."""
    flags = np.asarray(outcomes, bool)
    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci(method="wilson")
    return Finding(stage, measure, float(flags.mean()), len(flags), low, high, percent=True)


def mean(stage: str, measure: str, values: ArrayLike, *, percent: bool = False) -> Finding:
    """With a bootstrap interval. Pass differences for a paired comparison."""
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
    table = np.array(columns, float)
    n = table.shape[1]
    repeats = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, resampled = float(of_sums(*table.sum(1))), of_sums(*(table @ repeats.T))
    if n < 2 or not np.isfinite(resampled).all():
        return Finding(stage, measure, value, n, percent=percent)
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Finding(stage, measure, value, n, low, high, percent)


def aim(finding: Finding, relation: str, bound: float) -> Finding:
    """Adds a target, which the measured value is held to."""
    target = f"{relation} {bound:.0%}" if finding.percent else f"{relation} {bound:.4g}"
    met = bool(_RELATIONS[relation](finding.value, bound)) and finding.met is not False
    return replace(finding, target=", ".join(filter(None, [finding.target, target])), met=met)
