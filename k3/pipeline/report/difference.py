"""What differs between two runs: in what they were given, and in what came of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import JsonValue

from k3.config.document import leaves
from k3.pipeline.report.summary import results_of, sources_of
from k3.pipeline.run import RunRecord
from k3.records.results import Finding, Results
from k3.records.store import Store


@dataclass(frozen=True)
class Change:
    """None stands for a value that one of the runs lacks."""

    name: str
    a: JsonValue
    b: JsonValue


@dataclass(frozen=True)
class StageChange:
    name: str
    a: str | None
    b: str | None
    """The addresses."""
    causes: list[str]
    metrics: list[Change]


@dataclass(frozen=True)
class ResultChange:
    a: Finding | None
    b: Finding | None


@dataclass(frozen=True)
class Difference:
    a: str
    b: str
    recipe: list[Change]
    compute: list[Change]
    environment: list[Change]
    files: list[Change]
    """Digests, by the source's name and the file's."""
    stages: list[StageChange]
    results: list[ResultChange]
    gates: list[Change]

    @classmethod
    def of(cls, store: Store, a: RunRecord, b: RunRecord) -> Self:
        ours, theirs = (results_of(store, run) or Results() for run in (a, b))
        return cls(
            a=a.id,
            b=b.id,
            recipe=_changes(a.recipe, b.recipe),
            compute=_changes(a.compute, b.compute),
            environment=_changes(*(dict(run.environment or ()) for run in (a, b))),
            files=_changes(*(_files(store, run) for run in (a, b))),
            stages=list(_stages(a, b)),
            results=list(_results(ours, theirs)),
            gates=_changes(*({v.gate: v.passed for v in r.verdicts} for r in (ours, theirs))),
        )


def _changes(a: Mapping[str, JsonValue], b: Mapping[str, JsonValue]) -> list[Change]:
    ours, theirs = dict(leaves(dict(a))), dict(leaves(dict(b)))
    pairs = (Change(name, ours.get(name), theirs.get(name)) for name in ours | theirs)
    return [pair for pair in pairs if not _same(pair.a, pair.b)]


def _same(a: object, b: object) -> bool:
    return a == b or all(isinstance(value, float) and math.isnan(value) for value in (a, b))


def _files(store: Store, run: RunRecord) -> dict[str, JsonValue]:
    files: dict[str, JsonValue] = {}
    for source in sources_of(store, run):
        for file in source.files:
            name = file.name if file.name == source.name else f"{source.name}/{file.name}"
            files[f"{source.path}/{file.name}" if name in files else name] = file.digest
    return files


def _stages(a: RunRecord, b: RunRecord) -> Iterator[StageChange]:
    differing = set[str]()
    for name in a.outcomes | b.outcomes:
        ours, theirs = a.outcomes.get(name), b.outcomes.get(name)
        if ours and theirs and ours.address == theirs.address:
            continue
        differing.add(name)
        if not (ours and theirs):
            only = ["only in A" if ours else "only in B"]
            left, right = (side.address if side else None for side in (ours, theirs))
            yield StageChange(name, left, right, only, [])
            continue
        causes = ["given"] if name in a.chosen | b.chosen else []
        if (one := a.wanted.get(name)) and (other := b.wanted.get(name)):
            causes += ["settings"] * (one.settings != other.settings)
            causes += ["code"] * (one.source != other.source)
        causes += ["parents"] * bool(not causes or differing & {*ours.parents, *theirs.parents})
        metrics = _changes(ours.metrics, theirs.metrics)
        yield StageChange(name, ours.address, theirs.address, causes, metrics)


def _results(a: Results, b: Results) -> Iterator[ResultChange]:
    ours, theirs = ({(f.stage, f.measure): f for f in each.findings} for each in (a, b))
    for name in ours | theirs:
        one, other = ours.get(name), theirs.get(name)
        if not (one and other and one.n == other.n and _same(one.value, other.value)):
            yield ResultChange(one, other)
