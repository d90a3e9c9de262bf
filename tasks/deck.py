"""The page that Flyte's interface shows for a task."""

from collections.abc import Iterable
from html import escape

from k3.stages.progress import clock
from k3.stages.run import Run


def page(run: Run) -> str:
    """The newest stage's metrics, and where each stage so far has its artifact and its curves."""
    outcomes = list(run.outcomes.values())
    stages = (
        (o.name, "cached" if o.cached else clock(o.seconds), o.path, o.mlflow_run_id or "to come")
        for o in outcomes
    )
    html = f"<h2>Run {escape(run.id)}</h2>"
    if outcomes:
        metrics = ((name, f"{value:.5g}") for name, value in outcomes[-1].metrics.items())
        html += _table((outcomes[-1].name, "value"), metrics)
    return html + _table(("stage", "time", "artifact", "MLflow run"), stages)


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f'<table cellpadding="4" style="text-align: left">{row("th", head)}{body}</table>'
