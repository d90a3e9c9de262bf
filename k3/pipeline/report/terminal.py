"""A run's results as tables, and the commands to try next."""

import re
import shlex
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table

from k3.pipeline.models import CONFIG, find_run
from k3.pipeline.progress import clock
from k3.pipeline.report.page import report_path
from k3.pipeline.run import Run, RunRecord
from k3.records.results import RESULTS_FILE, Finding, Results
from k3.records.store import Store

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """A model's or a file name's control characters are shown, not obeyed by the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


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


def findings_table(findings: Iterable[Finding]) -> Table:
    rows = table(*Finding.COLUMNS, right=("value", "n"))
    for finding in findings:
        rows.add_row(*finding.cells(), style="red" if finding.met is False else None)
    return rows


def print_results(out: Console, results: Results) -> None:
    out.print(findings_table(results.findings))
    if results.verdicts:
        rows = table("gate", "value", "passed", right=("value",))
        for verdict in results.verdicts:
            value = "not measured" if verdict.value is None else f"{verdict.value:.4g}"
            passed, style = ("yes", None) if verdict.passed else ("NO", "red")
            rows.add_row(verdict.gate, value, passed, style=style)
        out.print(rows)


def print_run(out: Console, store: Store, run: RunRecord) -> None:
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
    evaluation = run.outcomes.get("evaluate")
    if evaluation and (raw := store.volume.read(f"{evaluation.address}/{RESULTS_FILE}")):
        print_results(out, Results.loads(raw))


def print_closing(run: Run) -> None:
    out, store = console(), Store(run.plan.site.store_url)
    out.print()
    print_run(out, store, find_run(store, run.id))
    out.print(f"The report is {report_path(run.id)}\nNext, try:", soft_wrap=True)
    site = f" --site {shlex.quote(run.site_name)}" if run.site_name else ""
    for command in _next_commands(store, run):
        out.print(f"  {command}{site}", soft_wrap=True)


def _next_commands(store: Store, run: Run) -> list[str]:
    models = [o.name for o in run.outcomes.values() if CONFIG in store.get(o.address).files]
    uses = ("k3 chat {} --prompt 'Compute (3+4)*2-5'", "k3 lineage {}", "k3 export {} my-model")
    return [*(use.format(models[-1]) for use in uses if models), "k3 show --json", "k3 ui"]
