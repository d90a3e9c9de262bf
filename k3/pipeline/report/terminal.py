"""A run's verdict and results, for a terminal."""

import shlex
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from k3.errors import visible
from k3.pipeline.models import find_run
from k3.pipeline.progress import clock
from k3.pipeline.report.page import report_path
from k3.pipeline.report.summary import RunSummary
from k3.pipeline.report.verdict import LEGEND, Remark, RunVerdict
from k3.pipeline.run import Run, RunRecord
from k3.records.results import Results, findings_table
from k3.records.store import Store

harmless = visible

MOST = 3
"""Misses and warnings that the verdict lists. The report has them all."""
_STYLES = {"good": "green", "warn": "yellow", "bad": "red", "plain": ""}


def console() -> Console:
    """Prints names and paths as they are, and wraps no table that goes to a file."""
    out = Console(markup=False, highlight=False, emoji=False, record=True)
    if not out.is_terminal:
        out.width = 200
    return out


def table(*headers: str, right: Iterable[str] = ()) -> Table:
    columns = (
        Column(h, justify="right" if h in right else "left", overflow="fold") for h in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def print_results(out: Console, results: Results) -> None:
    head, cells = findings_table(results.findings)
    rows = table(*head, right=("value", "n"))
    for finding, own in zip(results.findings, cells, strict=True):
        rows.add_row(*map(visible, own), style="red" if finding.met is False else None)
    out.print(rows)
    if results.verdicts:
        rows = table("gate", "value", "passed", right=("value",))
        for verdict in results.verdicts:
            passed, style = ("yes", None) if verdict.passed else ("NO", "red")
            rows.add_row(visible(verdict.gate), verdict.measured, passed, style=style)
        out.print(rows)


def print_run(out: Console, store: Store, run: RunRecord) -> None:
    """Every stage and every measurement, and last the verdict."""
    out.print(f"Run {run.id}" + (f" of {run.recipe['name']}" if run.recipe else ""), style="bold")
    rows = table("stage", "time", "artifact", right=("time",))
    for outcome in run.outcomes.values():
        found = "reused" if outcome.reused else "cached"
        rows.add_row(
            outcome.name, found if outcome.cached else clock(outcome.seconds), outcome.address
        )
    for name in run.stages:
        if name not in run.outcomes:
            rows.add_row(name, "", "not finished", style="dim")
    total = clock(sum(outcome.seconds for outcome in run.outcomes.values()))
    rows.add_row("total", total, store.volume.url(""), style="bold")
    out.print(rows)
    summary = RunSummary.of(store, run)
    if summary.results:
        print_results(out, summary.results)
    print_verdict(out, RunVerdict.of(summary))


def print_verdict(out: Console, verdict: RunVerdict) -> None:
    out.print(_text(verdict.headline), style="bold")
    rows = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for line in verdict.stages:
        name = f"  {line.stage} vs {line.over}" if line.over else f"  {line.stage}"
        rows.add_row(name, Text("; ").join(map(_text, line.remarks)))
    for segments in out.render_lines(rows, pad=False):
        row = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        row.rstrip()
        out.print(row)
    if any(line.over for line in verdict.stages):
        out.print(f"  {LEGEND}", style="dim")
    _print_first(out, "Missed", verdict.misses, "red")
    _print_first(out, "Warning", verdict.warnings, "yellow")
    for advice in verdict.advice:
        out.print(advice)


def _text(remark: Remark) -> Text:
    return Text(visible(remark.text), _STYLES[remark.tone])


def _print_first(out: Console, label: str, texts: Sequence[str], style: str) -> None:
    for number, text in enumerate(texts[:MOST], 1):
        more = len(texts) - MOST if number == MOST else 0
        ending = f" (and {more} more in the report)" if more else ""
        out.print(f"{label}: {visible(' '.join(text.split()))}{ending}", style=style)


def print_closing(run: Run) -> None:
    out, store = console(), Store(run.plan.site.store_url)
    verdict = RunVerdict.of(RunSummary.of(store, find_run(store, run.id)))
    out.print()
    print_verdict(out, verdict)
    out.print(f"The report is {report_path(run.id)}", soft_wrap=True)
    out.print("`k3 show` lists every stage and score, and `k3 ui` opens MLflow.", end=" ")
    out.print("Next, try:" if verdict.commands else "")
    site = f" --site {shlex.quote(run.site_name)}" if run.site_name else ""
    for command in verdict.commands:
        out.print(f"  {command}{site}", soft_wrap=True)
