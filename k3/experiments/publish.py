"""A study's conclusions: in the store, in MLflow, and as tables."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from k3.artifacts.volume import Volume
from k3.experiments.conclusions import TOLERANCE, Conclusions, Estimate, Row, conclude
from k3.experiments.study import Study
from k3.launch.report import console, table
from k3.lineage.courier import Courier
from k3.lineage.log import Log

FOLDER = "experiments"


def publish(study: Study) -> str:
    """Returns where in the store the conclusions lie."""
    found, volume, out = conclude(study), Volume(study.site.store_url), console()
    name, document = f"{FOLDER}/{study.id}.json", found.model_dump_json(indent=2)
    volume.write(name, document)
    _print(out, found)
    with Log(Courier(volume, study.site.mlflow_uri), study.name, study.id, None) as log:
        log.tag(study=study.id, workflow=study.kind)
        log.attach("conclusions.txt", out.export_text())
        log.attach("conclusions.json", document)
    out.print(f"Every trial is in {volume.url(name)}", soft_wrap=True)
    return name


def _print(out: Console, found: Conclusions) -> None:
    seeds = len(found.rows[0].trials)
    out.print(f"\n{found.name}: on the test split, seeds: {seeds}, 95% intervals", style="bold")
    for rows in _tables(found):
        out.print(rows)
    if any(row.lr_at_edge for row in found.rows):
        out.print("* The best rate is the highest or the lowest that was tried.")
    for row in found.rows:
        if row.diverged:
            out.print(
                f"{_label(row)}: {row.diverged} of {seeds} trials diverged, and are left out."
            )


def _tables(found: Conclusions) -> Iterator[Table]:
    names = list(dict.fromkeys(name for row in found.rows for name in row.metrics))
    titles = [name.replace("_", " ") for name in names]
    heads = ("active parameters", "FLOPs", "lr", *titles)
    means = table("arm", *heads, right=heads)
    gaps = table(f"less {found.rows[0].arm}", *titles, right=titles)
    for row in found.rows:
        lr = f"{row.lr:.3g}{'*' * row.lr_at_edge}" if row.lr else ""
        own = (_around(row.metrics.get(name)) for name in names)
        means.add_row(_label(row), f"{row.active_parameters:,}", f"{row.flops:.3g}", lr, *own)
        if row.differences:
            gaps.add_row(_label(row), *(_around(row.differences.get(n), "+") for n in names))

    target = f"within {TOLERANCE:.0%}"
    laws = table("law", "floor", "exponent", "last rung, predicted", "measured", "error", target)
    for law in found.laws:
        fitted = map(_between, (law.floor, law.exponent, law.predicted))
        verdict = "yes" if law.met else "no"
        laws.add_row(law.arm, *fitted, f"{law.measured:.4g}", f"{law.error:+.1%}", verdict)
    times = table("arm", "FLOPs", f"times {found.rows[0].arm}'s for the same loss", "K3's report")
    for one in found.multipliers:
        times.add_row(one.arm, f"{one.flops:.3g}", _between(one.times), f"{one.reported} for K2")
    return (rows for rows in (means, gaps, laws, times) if rows.row_count)


def _label(row: Row) -> str:
    return row.arm if row.rung is None else f"{row.arm}, rung {row.rung}"


def _around(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    half = "" if estimate.high is None else f" ± {estimate.high - estimate.value:.3f}"
    return f"{estimate.value:{sign}.3f}{half}"


def _between(estimate: Estimate) -> str:
    return f"{estimate.value:.4g} ({estimate.low:.4g} to {estimate.high:.4g})"
