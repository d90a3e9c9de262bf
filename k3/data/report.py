"""What became of every record of a source, for programs and for people."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from k3.data.clean.scrub import scrubbed
from k3.data.read.fields import Broken
from k3.data.read.records import Reading, check_broken

Step = Literal[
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
STEPS: tuple[Step, ...] = get_args(Step)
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
    dropped: Counter[tuple[Step, str]] = field(default_factory=Counter)
    changed: Counter[tuple[Step, str]] = field(default_factory=Counter)
    examples: dict[tuple[Step, str], list[DroppedRecord]] = field(default_factory=dict)
    broken: list[tuple[RecordOrigin, Broken]] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)

    def drop(
        self, step: Step, reason: str, origin: RecordOrigin, text: str = "", note: str = ""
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

    def change(self, step: Step, what: str, count: int = 1) -> None:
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
_STYLE = (
    "body{font:15px system-ui;margin:2em auto;max-width:70em}table{border-collapse:collapse}"
    "td,th{border-top:1px solid #ccc;padding:.3em .8em;text-align:left;vertical-align:top}"
    "pre{white-space:pre-wrap;overflow-wrap:anywhere;background:#f4f4f4;padding:.4em;margin:.2em 0}"
)


def write_report(folder: Path, name: str, tallies: Mapping[str, Tally]) -> str:
    """Writes `<name>.json`, `<name>.html` and `<name>-broken.jsonl`, and returns the page."""
    sources = [_source(key, tally) for key, tally in tallies.items()]
    document = {"version": VERSION, "sources": sources}
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1))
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
    page = "\n".join(_page(sources))
    (folder / f"{name}.html").write_text(page, "utf-8", "replace")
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


def _dropped(tally: Tally, step: Step) -> list[dict[str, Any]]:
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


def _page(sources: list[dict[str, Any]]) -> Iterator[str]:
    yield f'<!doctype html><meta charset="utf-8"><title>Data</title><style>{_STYLE}</style>'
    for source in sources:
        facts = (f"{k.replace('_', ' ')}: {v:,.9g}" for k, v in source.items() if _number(v))
        yield f"<h2>{escape(source['source'])}</h2><p>{', '.join(facts)}</p>"
        if unused := source.get("unused_fields"):
            yield f"<p>fields that were not used: {escape(', '.join(unused))}</p>"
        yield "<table><tr><th>step<th>kept<th>dropped and changed"
        for step in source["steps"]:
            yield f"<tr><td>{step['step']}<td>{step['kept']:,}<td>"
            for what, count in step["changed"].items():
                yield f"<div>changed {count:,}: {escape(what)}</div>"
            for entry in step["dropped"]:
                yield f"<details><summary>dropped {entry['records']:,}: {escape(entry['reason'])}"
                yield "</summary>"
                for shown in entry["examples"]:
                    yield escape(f"{shown['file']}:{shown['line']} {shown['note']}")
                    yield f"<pre>{escape(shown['text'])}</pre>"
                yield "</details>"
        yield "</table>"


def _number(value: object) -> bool:
    return isinstance(value, int | float)
