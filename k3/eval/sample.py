"""A score, problem by problem. Two models that met the same problems compare in pairs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from k3.eval.intervals import Values, bootstrap, gain, ratio, share
from k3.records.finding import Finding


@dataclass(frozen=True)
class Sample:
    """The score is Σ top / Σ bottom; without `bottom` it is a share, the mean of `top`."""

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
