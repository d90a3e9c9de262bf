"""Puts the page together. A part with nothing to show is left out."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from statistics import fmean

import yaml

from k3.artifacts.store import Store
from k3.config.site import home
from k3.records.results import Results
from k3.report import measured, texts, training
from k3.report.account import Account
from k3.report.graph import duration, graph, state
from k3.report.markup import Html, count, table, tag
from k3.stages.journal import Entry

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def report_path(run_id: str) -> Path:
    return home() / "reports" / f"{run_id}.html"


def save(page: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8")


def render(store: Store, run: Entry) -> str:
    account = Account.of(store, run)
    results = account.results or Results()
    sections = {
        "Stages": [tag("figure.span-12", graph(account))],
        "Specialists and student": list(measured.teaching(results)),
        "Training": list(training.curves(account)),
        "Inside the model": list(measured.inside(results)),
        "Data": list(texts.data(account)),
        "Transcripts": list(texts.transcripts(results)),
        "Results": list(measured.tables(results)),
        "Provenance": list(_provenance(account)),
    }
    body = [
        tag("section", tag("h2", title), tag("div.cards", cards), id=title.split()[0].lower())
        for title, cards in sections.items()
        if cards
    ]
    style = tag("style", Html(files("k3.report").joinpath("report.css").read_text("utf-8")))
    head = tag("head", _HEAD, tag("title", f"{run.name}: run {run.id}"), style)
    main = tag("main", _header(account), tag("div.tiles", _tiles(account, results)), body)
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _header(account: Account) -> Html:
    run = account.run
    badges = []
    if run.seconds is None:
        done = f"{len(run.outcomes)} of {len(run.stages)} stages finished"
        badges.append(tag("span.badge.warn", done))
    if gone := len(run.outcomes) - len(account.manifests):
        badges.append(tag("span.badge.warn", f"{gone} of its artifacts are no longer in the store"))
    if account.results and (verdicts := account.results.verdicts):
        passed = f"{sum(verdict.passed for verdict in verdicts)} of {len(verdicts)} gates passed"
        badges.append(
            tag("span.badge.good" if account.results.passed else "span.badge.bad", passed)
        )
    facts = [
        f"Run {run.id}",
        f"{datetime.fromtimestamp(run.launched, UTC):%Y-%m-%d %H:%M} UTC",
        " in ".join(str(run.compute[key]) for key in ("device", "precision") if key in run.compute),
        run.environment.code if run.environment else "",
    ]
    return tag("header", tag("h1", run.name), badges, tag("p", " · ".join(filter(None, facts))))


def _tiles(account: Account, results: Results) -> Iterator[Html]:
    def tile(name: str, value: str, note: str) -> Html:
        return tag("div", tag("span", name), tag("b", value), tag("small", note))

    run = account.run
    total, active = (account.metric("release", n) for n in ("parameters", "active_parameters"))
    if total and active:
        yield tile("Parameters", count(total), f"{count(active)} active for a token")
    cached = sum(outcome.cached for outcome in run.outcomes.values())
    seconds = run.seconds or sum(outcome.seconds for outcome in run.outcomes.values())
    yield tile(
        "Time", duration(seconds), f"{len(run.outcomes) - cached} stages made, {cached} cached"
    )
    if tokens := account.metric("pack", "train_tokens"):
        yield tile("Corpus", count(tokens), "tokens to train on")
    keyed = {finding.key: finding for finding in results.findings}
    if row := keyed.get("bits_per_byte"):
        yield tile("Bits per byte", f"{row.value:.3g}", row.cells()[3])

    def success(subject: str) -> list[float]:
        return [
            s.success.value for s in results.scores if (s.subject, s.effort) == (subject, "max")
        ]

    if student := success("student"):
        note = f"SFT: {fmean(sft):.0%}" if (sft := success("sft")) else "mean of the domains"
        yield tile("Student at max effort", f"{fmean(student):.0%}", note)
    if row := keyed.get("draft/tokens_per_pass"):
        yield tile("Tokens a pass, drafted", f"{row.value:.3g}", row.cells()[3])


def _provenance(account: Account) -> Iterator[Html]:
    run = account.run
    rows = [
        (
            name,
            state(account, name)[1],
            tag("code", outcome.address),
            account.manifests[name].kernels if name in account.manifests else None,
            tag("code", outcome.mlflow_run_id),
        )
        for name, outcome in run.outcomes.items()
    ]
    parts = {"Artifacts": table(("stage", "time", "artifact", "kernels", "MLflow run"), rows)}
    for title, settings in (("Recipe", run.recipe), ("Compute", run.compute)):
        if settings:
            text = yaml.safe_dump(
                settings, sort_keys=False, default_flow_style=None, allow_unicode=True
            )
            parts[title] = tag("pre", text)
    if here := run.environment:
        about = f"# {here.code}; Python {here.python} on {here.platform}\n"
        parts["Environment"] = tag("pre", about + here.requirements())
    folds = (tag("details", tag("summary", title), part) for title, part in parts.items())
    yield tag("figure.span-12", folds)
