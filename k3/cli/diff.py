"""Show what differs between two runs: recipe, code, data, artifacts and results."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from pydantic import JsonValue
from rich.table import Table

from k3.artifacts.store import Store
from k3.cli.options import RUN_HELP, add_json, print_json
from k3.config import load_site
from k3.launch.models import find_run
from k3.launch.report import console, harmless, table
from k3.records.finding import Finding
from k3.report.difference import Change, Difference, ResultChange

SHOWN_ROWS = 40
HEADLINES = ("validation_loss", "success", "loss", "train_tokens", "kept")
"""Of a stage's metrics, the first of these that changed is shown."""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=RUN_HELP)
    parser.add_argument("b", nargs="?", metavar="B", help="likewise (default: latest)")
    add_json(parser)


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    difference = Difference.of(store, find_run(store, args.a), find_run(store, args.b))
    if args.json:
        print_json(difference)
        return
    out, tables = console(), [rows for rows in _tables(difference) if rows.row_count]
    out.print(f"A is run {difference.a}, and B is run {difference.b}", style="bold")
    for rows in tables:
        out.print(rows)
    if not tables:
        out.print("Nothing differs.")


def _tables(difference: Difference) -> Iterator[Table]:
    yield _changes("recipe", difference.recipe)
    yield _changes("compute", difference.compute)
    yield _changes("environment", difference.environment)
    yield _changes("source file", difference.files, most=16)
    stages = table("stage", "differs in", "metric", "A", "B", right=("A", "B"))
    for stage in difference.stages:
        changed = {change.name: change for change in stage.metrics}
        shown = next((changed[name] for name in HEADLINES if name in changed), None)
        cells = (shown.name, _cell(shown.a), _cell(shown.b)) if shown else ()
        stages.add_row(stage.name, ", ".join(stage.causes), *cells)
    yield stages
    results = table("stage", "result, with its 95% interval", "A", "B", "B − A", right=("B − A",))
    for change in difference.results:
        either = change.a or change.b
        assert either
        name = harmless(either.measure)
        results.add_row(either.stage, name, _score(change.a), _score(change.b), _gain(change))
    yield results
    yield _changes("gate passed", difference.gates)


def _changes(title: str, changes: Sequence[Change], most: int | None = None) -> Table:
    rows = table(title, "A", "B")
    for change in changes[:SHOWN_ROWS]:
        rows.add_row(harmless(change.name), _cell(change.a)[:most], _cell(change.b)[:most])
    if len(changes) > SHOWN_ROWS:
        rows.add_row(f"and {len(changes) - SHOWN_ROWS:,} more, which --json lists", style="dim")
    return rows


def _cell(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "–" if value is None else harmless(str(value))


def _score(finding: Finding | None) -> str:
    if finding is None:
        return "–"
    _, _, value, interval, *_ = finding.cells()
    return f"{value} ({interval})" if interval else value


def _gain(change: ResultChange) -> str:
    if not (change.a and change.b):
        return ""
    gain = change.b.value - change.a.value
    return f"{gain:+.1%}" if change.a.percent else f"{gain:+.4g}"
