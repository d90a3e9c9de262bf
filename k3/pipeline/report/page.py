"""Puts the page together. A part with nothing to show is left out."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from k3.config.recipe import specialist_name
from k3.config.site import home
from k3.config.tasks import DOMAINS, EFFORTS
from k3.pipeline.report.charts import (
    Cell,
    Dot,
    Series,
    bars,
    duration,
    graph,
    heat,
    legend,
    lines,
    state,
)
from k3.pipeline.report.markup import Content, Html, card, count, table, tag
from k3.pipeline.report.summary import RunSummary
from k3.pipeline.run import RunRecord
from k3.records.results import Finding, Mix, NeedleCell, Results, Score, Transcript, Turn
from k3.records.store import Store

# The data's funnel and sources, and the model's transcripts.

SHOWN_CHARACTERS = 4000


def data(account: RunSummary) -> Iterator[Html]:
    for funnel in account.funnels:
        note = "The records that each step leaves. Open a reason for examples."
        yield card(f"Funnel: {funnel['source']}", note, _funnel(funnel), span=12)
    if account.sources:
        rows = [
            (s.path, f"{len(s.files):,}", count(s.bytes), tag("code", s.digest))
            for s in account.sources
        ]
        listed = table(("source", "files", "bytes", "digest"), rows, ("files", "bytes"))
        note = "SHA-256 over the files' names and digests, which k3 lineage --json lists."
        yield card("Source files", note, listed, span=12)


def transcripts(results: Results) -> Iterator[Html]:
    by_domain = sorted(results.transcripts, key=lambda transcript: transcript.domain)
    for domain, own in groupby(by_domain, lambda transcript: transcript.domain):
        yield card(domain, "", (_transcript(each, i == 0) for i, each in enumerate(own)))


def _funnel(funnel: dict[str, Any]) -> Html:
    def row(name: str, kept: int, why: Content) -> Html:
        share = f"width:{100 * kept / max(funnel['records'], 1):.1f}%"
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

    steps = (row(step["step"], step["kept"], reasons(step)) for step in funnel["steps"])
    return tag("div.funnel", row("records", funnel["records"], None), steps)


def _transcript(transcript: Transcript, first: bool) -> Html:
    reward = tag(
        f"span.badge.{'good' if transcript.reward > 0 else 'bad'}",
        f"reward {transcript.reward:.3g}",
    )
    about = f"{transcript.env} · {transcript.effort} · {transcript.tokens:,} tokens "
    turns = map(_turn, transcript.turns)
    return tag(
        "details.transcript", tag("summary", about, reward), turns, open="" if first else None
    )


def _turn(turn: Turn) -> Html:
    return tag(
        "div.turn.own" if turn.role == "assistant" else "div.turn",
        tag("b", turn.role),
        turn.thinking.strip() and tag("pre.thinking", _cut(turn.thinking)),
        turn.text.strip() and tag("pre", _cut(turn.text)),
    )


def _cut(text: str) -> str:
    if (over := len(text) - SHOWN_CHARACTERS) <= 0:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}"


# The training stages' curves.


def curves(account: RunSummary) -> Iterator[Html]:
    def dots(stage: str, metric: str) -> list[Dot]:
        return [Dot(p.step, p.mean) for p in account.curves.get(stage, {}).get(metric, ())]

    def single(stage: str, metric: str, x_name: str = "step") -> Html | None:
        return lines([Series("", "blue", dots(stage, metric))], x_name)

    # With the MTP layer, `loss` holds its term too, and cannot be set beside validation's.
    marks, loss = _pretraining(account, "next_token_loss", "loss")
    validation = Series("validation", "orange", _pretraining(account, "validation_loss")[1])
    pretraining = lines([Series("training", "blue", loss), validation], "step", span=8, marks=marks)
    if pretraining:
        note = "Nats a token. One cosine spans the phases, each marked with its context."
        yield card("Pretraining loss", note, pretraining, span=8)

    sft = [Series("training", "blue", dots("sft", "loss"))]
    sft.append(Series("validation", "orange", dots("sft", "validation_loss")))
    busiest = Series("", "blue", _pretraining(account, "busiest_expert")[1])
    cards = [("SFT loss", "Nats a token of the assistant's.", lines(sft, "step"))]
    for domain in DOMAINS:
        efforts = [Series(e, e, dots(specialist_name(domain, e), "success")) for e in EFFORTS]
        chart = lines(efforts, "round", percent=True)
        cards.append((f"RL: {domain}", "Each specialist's success while it trains.", chart))
    cards += [
        ("Reward model", "Loss on preference pairs.", single("reward-model", "loss")),
        (
            "Distillation",
            "KL from the teachers, nats an episode.",
            single("distill", "episode_kl", "round"),
        ),
        ("Draft loss", "−log of the acceptance rate.", single("draft", "loss")),
        (
            "Quantile Balancing",
            "The busiest expert's load over the mean.",
            lines([busiest], "pretraining step"),
        ),
    ]
    yield from (card(title, note, chart) for title, note, chart in cards if chart)


def _pretraining(account: RunSummary, *metrics: str) -> tuple[list[tuple[float, str]], list[Dot]]:
    """Where each phase begins, and the first of `metrics` that was logged, through all phases."""
    marks, dots, offset = list[tuple[float, str]](), list[Dot](), 0
    settings = account.run.recipe.get("pretrain")
    phases = settings.get("phases") if isinstance(settings, dict) else None
    for index, phase in enumerate(phases if isinstance(phases, list) else ()):
        own = account.curves.get(f"pretrain-{index + 1}", {})
        if not (steps := max((curve[-1].step for curve in own.values() if curve), default=0)):
            continue
        marks.append((offset, str(phase.get("context", "") if isinstance(phase, dict) else "")))
        curve = next((own[metric] for metric in metrics if metric in own), [])
        dots += (Dot(offset + point.step, point.mean) for point in curve)
        offset += steps
    return marks, dots


# What the `evaluate` stage found.

SUBJECTS = {
    "sft": ("SFT", "grey"),
    "specialist": ("specialist", "orange"),
    "student": ("student", "blue"),
}
MOST_CELLS = 4096
"""Beyond this, neighbouring ranks of experts share a cell: the full model has 80,000 loads."""


def teaching(results: Results) -> Iterator[Html]:
    domains = list(dict.fromkeys(score.domain for score in results.scores))

    def series(domain: str, *, by_tokens: bool) -> Iterator[Series]:
        for subject, (name, colour) in SUBJECTS.items():
            own = [s for s in results.scores if (s.subject, s.domain) == (subject, domain)]
            own.sort(key=lambda score: EFFORTS.index(score.effort))
            yield Series(name, colour, [_dot(score, by_tokens) for score in own])

    for domain in domains:
        chart = bars(series(domain, by_tokens=False), EFFORTS, "effort")
        yield card(f"Success: {domain}", "Three specialists against the one student.", chart)
    for domain in domains:
        chart = lines(series(domain, by_tokens=True), "tokens an episode", percent=True)
        yield card(f"Success against tokens: {domain}", "At low, high and max effort.", chart)


def inside(results: Results) -> Iterator[Html]:
    if results.expert_loads:
        yield _loads(results.expert_loads)
    if results.mixes:
        yield _mixes(results.mixes)
    if results.needle:
        yield _needle(results.needle)
    if rows := [finding for finding in results.findings if finding.stage == "quantize"]:
        note = "The model with MXFP4 experts, against its master weights."
        yield card("Quantisation loss", note, tag("dl", map(_figure, rows)))
    if results.acceptance:
        dots = [
            Dot(i, row.value, row.low, row.high, hint=_hint(row))
            for i, row in enumerate(results.acceptance)
        ]
        places = [str(i + 1) for i in range(len(dots))]
        chart = bars([Series("", "blue", dots)], places, "position in the draft")
        yield card("Draft acceptance", "How often a guess stood, if those before it did.", chart)


def tables(results: Results) -> Iterator[Html]:
    if results.verdicts:
        rows = [
            (v.gate, "not measured" if v.value is None else f"{v.value:.4g}", _badge(v.passed))
            for v in results.verdicts
        ]
        note = "A release that fails one is registered, and not promoted."
        yield card("Gates", note, table(("gate", "value", "passed"), rows, ("value",)), span=12)
    if results.findings:
        cells = ((*finding.cells()[:-1], _badge(finding.met)) for finding in results.findings)
        listed = table(Finding.COLUMNS, cells, ("value", "n"))
        yield card("Every measurement", "On held-out data.", listed, span=12)


def _dot(score: Score, by_tokens: bool) -> Dot:
    success = score.success
    hint = f"{score.subject} at {score.effort}: {_hint(success)}; {score.tokens.value:.0f} tokens"
    x = score.tokens.value if by_tokens else EFFORTS.index(score.effort)
    return Dot(x, success.value, success.low, success.high, score.effort[0].upper(), hint)


def _hint(finding: Finding) -> str:
    _, _, value, interval, n, *_ = finding.cells()
    return f"{value} ({interval}, n = {n})" if interval else f"{value} (n = {n})"


def _badge(met: bool | None) -> Content:
    return (
        None
        if met is None
        else tag("span.badge.good", "yes")
        if met
        else tag("span.badge.bad", "no")
    )


def _figure(finding: Finding) -> Html:
    _, measure, value, interval, *_ = finding.cells()
    return tag("div", tag("dt", measure), tag("dd", value, interval and tag("small", interval)))


def _loads(loads: Sequence[Sequence[float]]) -> Html:
    experts = len(loads[0])
    group = math.ceil(len(loads) * experts / MOST_CELLS)

    def row(layer: Sequence[float]) -> list[Cell]:
        shares = [load / (fmean(layer) or 1) for load in layer]
        if group > 1:
            shares.sort(reverse=True)
            shares = [fmean(shares[i : i + group]) for i in range(0, experts, group)]
        return [
            Cell("orange" if s > 1 else "blue", abs(s - 1), f"{s:.2f} × the mean", f"{s:.1f}")
            for s in shares
        ]

    chart = heat(
        [row(layer) for layer in loads],
        [f"MoE {i + 1}" for i in range(len(loads))],
        [str(i + 1) for i in range(0, experts, group)],
        "expert" if group == 1 else f"experts from the busiest down, {group} to a cell",
        span=6,
    )
    key = legend([("below the mean", "blue"), ("above it", "orange")])
    note = "The base model's held-out tokens for each expert, over the layer's mean."
    return card("Expert loads", note, chart, key, span=6)


def _mixes(mixes: Sequence[Mix]) -> Html:
    sources = ["embedding", *(f"block {i}" for i in range(1, max(len(m.weights) for m in mixes)))]

    def cell(mix: Mix, source: int) -> Cell | None:
        if source >= len(mix.weights):
            return None
        weight = mix.weights[source]
        hint = f"{mix.reader} reads {sources[source]}: {weight:.3f}"
        return Cell("violet", weight, hint, f"{weight:.2f}")

    cells = [[cell(mix, source) for mix in mixes] for source in range(len(sources))]
    readers = [mix.reader.replace("attention", "attn") for mix in mixes]
    note = "What each sublayer reads, as a mean over held-out tokens. A column adds up to 1."
    return card("AttnRes weights", note, heat(cells, sources, readers, "layer", span=6), span=6)


def _needle(needle: Sequence[NeedleCell]) -> Html:
    lengths, depths = sorted({c.tokens for c in needle}), sorted({c.depth for c in needle})
    cells = {
        (c.depth, c.tokens): Cell("green", c.found.value, _hint(c.found), f"{c.found.value:.0%}")
        for c in needle
    }
    grid = [[cells.get((depth, length)) for length in lengths] for depth in depths]
    rows, columns = [f"{depth:.0%}" for depth in depths], [_length(length) for length in lengths]
    chart = heat(grid, rows, columns, "tokens of text", span=4)
    return card("Needle retrieval", "Found, by the needle's depth in the text.", chart)


def _length(tokens: int) -> str:
    return f"{tokens:,}" if tokens < 10_000 else count(tokens)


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


def render(store: Store, run: RunRecord) -> str:
    account = RunSummary.of(store, run)
    results = account.results or Results()
    sections = {
        "Stages": [tag("figure.span-12", graph(account))],
        "Specialists and student": list(teaching(results)),
        "Training": list(curves(account)),
        "Inside the model": list(inside(results)),
        "Data": list(data(account)),
        "Transcripts": list(transcripts(results)),
        "Results": list(tables(results)),
        "Provenance": list(_provenance(account)),
    }
    body = [
        tag("section", tag("h2", title), tag("div.cards", cards), id=title.split()[0].lower())
        for title, cards in sections.items()
        if cards
    ]
    style = tag(
        "style", Html(files("k3.pipeline.report").joinpath("report.css").read_text("utf-8"))
    )
    head = tag("head", _HEAD, tag("title", f"{run.name}: run {run.id}"), style)
    main = tag("main", _header(account), tag("div.tiles", _tiles(account, results)), body)
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _header(account: RunSummary) -> Html:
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


def _tiles(account: RunSummary, results: Results) -> Iterator[Html]:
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


def _provenance(account: RunSummary) -> Iterator[Html]:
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
