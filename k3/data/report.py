"""What became of every record of a source, for programs and for people."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from k3.data.clean.scrub import scrubbed
from k3.data.read.fields import Broken
from k3.data.read.records import Reading, check_broken
from k3.records.html import Children, Html, card, document, tag

CleaningStep = Literal[
    "read",
    "repair",
    "licence",
    "language",
    "heuristics",
    "quality",
    "rephrase",
    "fidelity",
    "length",
    "evaluation",
    "scrub",
    "duplicates",
    "sample",
]
STEPS: tuple[CleaningStep, ...] = get_args(CleaningStep)
EXAMPLES, EXCERPT = 3, 240


class RecordOrigin(NamedTuple):
    file: str
    """Within the source, so that a report does not depend on where the files lie."""
    line: int


class DroppedRecord(NamedTuple):
    origin: RecordOrigin
    text: str
    note: str


@dataclass
class Tally:
    """Tallies add up to the same one in any order."""

    records: int = 0
    kept: int = 0
    """Counted where they are written, apart from the drops, so that a lost record shows."""
    dropped: Counter[tuple[CleaningStep, str]] = field(default_factory=Counter)
    changed: Counter[tuple[CleaningStep, str]] = field(default_factory=Counter)
    examples: dict[tuple[CleaningStep, str], list[DroppedRecord]] = field(default_factory=dict)
    broken: list[tuple[RecordOrigin, Broken]] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)

    def drop(
        self, step: CleaningStep, reason: str, origin: RecordOrigin, text: str = "", note: str = ""
    ) -> None:
        self.dropped[step, reason] += 1
        shown = self.examples.setdefault((step, reason), [])
        if len(shown) < EXAMPLES or origin <= shown[-1].origin:
            # A report must not leak what the corpus was spared.
            example = DroppedRecord(origin, scrubbed(text[:4096])[0][:EXCERPT], scrubbed(note)[0])
            shown[:] = sorted([*shown, example])[:EXAMPLES]

    def set_aside(self, broken: Broken, origin: RecordOrigin) -> None:
        self.broken.append((origin, broken))
        self.drop("read", broken.reason, origin, note=broken.detail)

    def change(self, step: CleaningStep, what: str, count: int = 1) -> None:
        self.changed[step, what] += count

    def add(self, other: "Tally") -> None:
        self.records += other.records
        self.kept += other.kept
        self.dropped += other.dropped
        self.changed += other.changed
        self.broken += other.broken
        self.reading.merge(other.reading)
        for key, examples in other.examples.items():
            self.examples[key] = sorted([*self.examples.get(key, ()), *examples])[:EXAMPLES]

    def require_whole(self, source: str, max_broken: float) -> None:
        first = str(min(self.broken, key=lambda entry: entry[0])[1]) if self.broken else ""
        check_broken(source, len(self.broken), self.records, first, max_broken)

    def summary(self) -> str:
        reasons = (f"{count:,} {reason}" for (_, reason), count in self.dropped.most_common(4))
        return f"{self.records:,} records, of which were dropped: {', '.join(reasons) or 'none'}"


VERSION = 1


def write_report(folder: Path, name: str, tallies: Mapping[str, Tally]) -> str:
    """Writes `<name>.json`, `<name>.html` and `<name>-broken.jsonl`, and returns the page."""
    sources = [_source(key, tally) for key, tally in tallies.items()]
    written = {"version": VERSION, "sources": sources}
    (folder / f"{name}.json").write_text(json.dumps(written, indent=1))
    with (folder / f"{name}-broken.jsonl").open("w") as file:
        for key, tally in tallies.items():
            for origin, broken in sorted(tally.broken, key=lambda e: (e[0], str(e[1]))):
                cause = {"reason": broken.reason, "detail": scrubbed(broken.detail)[0]}
                file.write(json.dumps({"source": key, **origin._asdict(), **cause}) + "\n")
            if tally.broken:
                logging.getLogger(__name__).warning(
                    "%s: set aside %d broken records of %d; %s-broken.jsonl lists them",
                    *(key, len(tally.broken), tally.records, name),
                )
    page = document("Data", tag("div.cards", map(funnel, sources)))
    (folder / f"{name}.html").write_text(page, "utf-8")
    return page


def totals(tallies: Mapping[str, Tally]) -> dict[str, float]:
    total = Tally()
    for tally in tallies.values():
        total.add(tally)
    metrics = {"records": total.records, "kept": total.kept, "broken": len(total.broken)}
    for (step, _), count in sorted(total.dropped.items()):
        metrics[f"dropped_{step}"] = metrics.get(f"dropped_{step}", 0) + count
    return dict(metrics)


def _source(key: str, tally: Tally) -> dict[str, Any]:
    steps, left = [], tally.records
    for step in STEPS:
        dropped = _dropped(tally, step)
        changed = {what: n for (s, what), n in sorted(tally.changed.items()) if s == step and n}
        if dropped or changed:
            left -= sum(entry["records"] for entry in dropped)
            steps.append({"step": step, "kept": left, "dropped": dropped, "changed": changed})
    assert left == tally.kept, f"{key}: {left} records were not dropped, but {tally.kept} are kept"
    counts = {"source": key, "records": tally.records, "kept": left, "steps": steps}
    unused = dict(sorted(tally.reading.unused.items()))
    return counts | tally.facts | ({"unused_fields": unused} if unused else {})


def _dropped(tally: Tally, step: CleaningStep) -> list[dict[str, Any]]:
    return [
        {
            "reason": key[1],
            "records": count,
            "examples": [
                {**e.origin._asdict(), "text": e.text, "note": e.note} for e in tally.examples[key]
            ],
        }
        for key, count in sorted(tally.dropped.items())
        if key[0] == step
    ]


def funnel(source: dict[str, Any]) -> Html:
    """One source of a written report: the records that each step leaves, and why."""

    def row(name: str, kept: int, why: Children) -> Html:
        share = f"width:{100 * kept / max(source['records'], 1):.1f}%"
        bar = tag("div.track", tag("div", style=share))
        return tag("div.step", tag("b", name), bar, tag("span.right", f"{kept:,}"), tag("div", why))

    def reasons(step: dict[str, Any]) -> Iterator[Html]:
        for dropped in step["dropped"]:
            examples = (
                (
                    tag("p", f"{e['file']}:{e['line']} {e['note']}"),
                    e["text"] and tag("pre", e["text"]),
                )
                for e in dropped["examples"]
            )
            summary = tag("summary", f"dropped {dropped['records']:,}: {dropped['reason']}")
            yield tag("details", summary, examples)
        if changed := ", ".join(f"{what} {n:,}" for what, n in step["changed"].items()):
            yield tag("p", f"changed: {changed}")

    numbers = ((key, value) for key, value in source.items() if isinstance(value, int | float))
    note = ", ".join(f"{key.replace('_', ' ')}: {value:,.9g}" for key, value in numbers)
    if unused := source.get("unused_fields"):
        note += f"; fields that were not used: {', '.join(unused)}"
    steps = (row(step["step"], step["kept"], reasons(step)) for step in source["steps"])
    rows = tag("div.funnel", row("records", source["records"], None), steps)
    return card(f"Funnel: {source['source']}", note, rows, span=12)
