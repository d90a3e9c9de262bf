"""What each step kept and dropped, for programs and for people."""

import json
import logging
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from k3.data.clean.scrub import scrubbed
from k3.data.tally import STEPS, Step, Tally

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
    return {"source": key, "records": tally.records, "kept": left, "steps": steps, **tally.facts}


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
