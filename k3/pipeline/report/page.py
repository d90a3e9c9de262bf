"""A run's report, as one page. A part with nothing to show is left out."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from statistics import fmean

import yaml

from k3.config.recipe import specialist_name
from k3.config.site import home
from k3.config.tasks import EFFORTS
from k3.data.report import funnel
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
from k3.pipeline.report.summary import RunSummary, base_name
from k3.pipeline.report.verdict import LEGEND, TONES, RunVerdict, StageLine
from k3.pipeline.run import RunRecord
from k3.records.html import Children, Html, card, count, document, table, tag
from k3.records.results import Finding, Gain, Mix, NeedleCell, Results, Score, Transcript, Turn
from k3.records.store import Store

SHOWN_CHARACTERS = 4000
SUBJECTS = {
    "sft": ("SFT", "grey"),
    "specialist": ("specialist", "orange"),
    "student": ("student", "blue"),
}
MOST_CELLS = 4096
"""Beyond this, neighbouring ranks of experts share a cell: the full model has 80,000 loads."""


def report_path(run_id: str) -> Path:
    return home() / "reports" / f"{run_id}.html"


def save(page: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8")


def render(store: Store, run: RunRecord) -> str:
    summary = RunSummary.of(store, run)
    results = summary.results or Results()
    parts = {
        "Stages": [tag("figure.span-12", graph(summary))],
        "Gains": [*gains(results), *teaching(results)],
        "Training": list(curves(summary)),
        "Inside the model": list(inside(results)),
        "Data": list(data(summary)),
        "Transcripts": list(transcripts(results)),
        "Results": list(tables(results)),
        "Provenance": list(_provenance(summary)),
    }
    anchors = {title: title.split()[0].lower() for title, cards in parts.items() if cards}
    return document(
        f"{run.name}: run {run.id}",
        _header(summary),
        _verdict(RunVerdict.of(summary)),
        tag("nav", (tag("a", title, href=f"#{anchor}") for title, anchor in anchors.items())),
        tag("div.tiles", _tiles(summary, results)),
        [
            tag("section", tag("h2", title), tag("div.cards", parts[title]), id=anchor)
            for title, anchor in anchors.items()
        ],
    )


def _header(summary: RunSummary) -> Html:
    run, gone = summary.run, len(summary.run.outcomes) - len(summary.manifests)
    lost = tag("span.badge.warn", f"{gone} of its artifacts are no longer in the store")
    base = summary.manifests["base"].config if "base" in summary.manifests else {}
    facts = [
        f"From {base_name(base)}" if base else "",
        f"Run {run.id}",
        f"{datetime.fromtimestamp(run.launched, UTC):%Y-%m-%d %H:%M} UTC",
        " in ".join(str(run.compute[key]) for key in ("device", "precision") if key in run.compute),
        run.environment.code if run.environment else "",
    ]
    about = tag("p", " · ".join(filter(None, facts)))
    return tag("header", tag("h1", run.name), lost if gone else None, about)


def _verdict(verdict: RunVerdict) -> Html:
    def listed(kind: str, title: str, texts: Sequence[str]) -> Children:
        """The first few, so that a long list does not push all else off the screen."""
        first, rest = (tag("ul", (tag("li", t) for t in own)) for own in (texts[:3], texts[3:]))
        more = tag("details", tag("summary", f"{len(texts) - 3} more"), rest) if texts[3:] else None
        return tag(f"div.list.{kind}", tag("h3", title), first, more) if texts else None

    def row(line: StageLine) -> Html:
        said = (tag(f"span.{own.tone}", own.text.replace("->", "→")) for own in line.remarks)
        name = tag("dt", tag("b", line.stage), line.over and f" vs {line.over}")
        return tag("div", name, tag("dd", said))

    commands = tag("pre", "\n".join(verdict.commands)) if verdict.commands else None
    advice = [tag("p", text) for text in verdict.advice]
    return tag(
        f"section.verdict.{verdict.headline.tone}",
        tag("h2", verdict.headline.text),
        tag("dl", map(row, verdict.stages)),
        tag("small", LEGEND) if any(line.over for line in verdict.stages) else None,
        listed("bad", "Missed", verdict.misses),
        listed("warn", "Warnings", verdict.warnings),
        tag("div.list", tag("h3", "Next"), advice, commands) if advice or commands else None,
    )


def data(summary: RunSummary) -> Iterator[Html]:
    yield from map(funnel, summary.funnels)
    if summary.sources:
        rows = [
            (s.path, f"{len(s.files):,}", count(s.bytes), tag("code", s.digest))
            for s in summary.sources
        ]
        listed = table(("source", "files", "bytes", "digest"), rows, ("files", "bytes"))
        note = "SHA-256 over the files' names and digests, which k3 lineage --json lists."
        yield card("Source files", note, listed, span=12)


def transcripts(results: Results) -> Iterator[Html]:
    by_domain = sorted(results.transcripts, key=lambda transcript: transcript.domain)
    span = 12 // min(3, len({transcript.domain for transcript in by_domain}) or 1)
    for domain, own in groupby(by_domain, lambda transcript: transcript.domain):
        yield card(domain, "", (_transcript(t, i == 0) for i, t in enumerate(own)), span=span)


def _transcript(transcript: Transcript, first: bool) -> Html:
    reward = tag(
        f"span.badge.{'good' if transcript.reward > 0 else 'bad'}",
        f"reward {transcript.reward:.3g}",
    )
    facts = (transcript.env, transcript.effort, f"{transcript.tokens:,} tokens ")
    about = " · ".join(filter(None, facts))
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


def curves(summary: RunSummary) -> Iterator[Html]:
    def dots(stage: str, metric: str) -> list[Dot]:
        return [Dot(p.step, p.mean) for p in summary.curves.get(stage, {}).get(metric, ())]

    def single(stage: str, metric: str) -> Html | None:
        return lines([Series("", "blue", dots(stage, metric))], "step")

    # With the MTP layer, `loss` holds its term too, and cannot be set beside validation's.
    marks, loss = _pretraining(summary, "next_token_loss", "loss")
    validation = Series("validation", "orange", _pretraining(summary, "validation_loss")[1])
    pretraining = lines([Series("training", "blue", loss), validation], "step", span=8, marks=marks)
    if pretraining:
        note = "Nats a token. One cosine spans the phases, each marked with its context."
        yield card("Pretraining loss", note, pretraining, span=8)

    def validated(stage: str, metric: str) -> Html | None:
        training = Series("training", "blue", dots(stage, metric))
        held_out = Series("validation", "orange", dots(stage, f"validation_{metric}"))
        return lines([training, held_out], "step")

    busiest = Series("", "blue", _pretraining(summary, "busiest_expert")[1])
    cards = [
        ("SFT loss", "Nats a token of the assistant's.", validated("sft", "loss")),
        ("DPO loss", "On preference pairs.", validated("dpo", "loss")),
        ("Reward model", "Loss on preference pairs.", validated("reward-model", "loss")),
    ]
    for domain in summary.domains:
        if (alone := specialist_name(domain)) in summary.curves:
            note = "Mean reward: sampled in training, and greedy in validation."
            cards.append((f"RL: {domain}", note, validated(alone, "success")))
        efforts = [Series(e, e, dots(specialist_name(domain, e), "success")) for e in EFFORTS]
        chart = lines(efforts, "step", percent=all(0 <= d.y <= 1 for s in efforts for d in s.dots))
        cards.append((f"RL: {domain}", "Each specialist's success while it trains.", chart))
    cards += [
        ("Distillation", "KL from the teachers, nats an episode.", single("distill", "episode_kl")),
        ("QAT loss", "Towards the unrounded model.", validated("quantize", "loss")),
        ("Draft loss", "−log of the acceptance rate.", single("draft", "loss")),
        (
            "Quantile Balancing",
            "The busiest expert's load over the mean.",
            lines([busiest], "pretraining step"),
        ),
    ]
    yield from (card(title, note, chart) for title, note, chart in cards if chart)


def _pretraining(summary: RunSummary, *metrics: str) -> tuple[list[tuple[float, str]], list[Dot]]:
    """Where each phase begins, and the first of `metrics` that was logged, through all phases."""
    marks, dots, offset = list[tuple[float, str]](), list[Dot](), 0
    settings = summary.run.recipe.get("pretrain")
    phases = settings.get("phases") if isinstance(settings, dict) else None
    for index, phase in enumerate(phases if isinstance(phases, list) else ()):
        own = summary.curves.get(f"pretrain-{index + 1}", {})
        if not (steps := max((curve[-1].step for curve in own.values() if curve), default=0)):
            continue
        marks.append((offset, str(phase.get("context", "") if isinstance(phase, dict) else "")))
        curve = next((own[metric] for metric in metrics if metric in own), [])
        dots += (Dot(offset + point.step, point.mean) for point in curve)
        offset += steps
    return marks, dots


def gains(results: Results) -> Iterator[Html]:
    def rows() -> Iterator[Sequence[Children]]:
        for gain in results.gains:
            name, before, after, change, *rest = gain.cells()
            marked = tag(f"span.{TONES[gain.direction]}", change)
            stage = tag("b", gain.stage), f" vs {gain.over}"
            yield stage, name, before, after, marked, *rest

    if results.gains:
        note = "Greedy and paired, on held-out problems. A colour marks a clear difference."
        listed = table(("stage", *Gain.COLUMNS), rows(), ("before", "after", "difference", "n"))
        yield card("Each stage beside its start", note, tag("div.gains", listed), span=12)


def teaching(results: Results) -> Iterator[Html]:
    domains = list(dict.fromkeys(score.domain for score in results.scores))

    def series(domain: str, *, by_tokens: bool) -> Iterator[Series]:
        for subject, (name, colour) in SUBJECTS.items():
            own = [s for s in results.scores if (s.subject, s.domain) == (subject, domain)]
            own.sort(key=lambda score: EFFORTS.index(score.effort))
            yield Series(name, colour, [_dot(score, by_tokens) for score in own])

    for domain in domains:
        chart = bars(series(domain, by_tokens=False), EFFORTS, "effort")
        yield card(f"Success: {domain}", "Sampled: the specialists against the student.", chart)
    for domain in domains:
        chart = lines(series(domain, by_tokens=True), "tokens an episode", percent=True)
        yield card(f"Success against tokens: {domain}", "At each effort.", chart)


def inside(results: Results) -> Iterator[Html]:
    if results.expert_loads:
        yield _loads(results.expert_loads)
    if results.mixes:
        yield _mixes(results.mixes)
    if results.needle:
        yield _needle(results.needle)
    if rows := [finding for finding in results.findings if finding.stage == "quantize"]:
        note = "The model in MXFP4, against its master weights."
        yield card("Quantization loss", note, tag("dl", map(_figure, rows)))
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
        rows = [(v.gate, v.measured, _badge(v.passed)) for v in results.verdicts]
        note = "A release that fails one is registered, and not promoted."
        yield card("Gates", note, table(("gate", "value", "passed"), rows, ("value",)), span=12)
    if results.findings:
        stages = dict.fromkeys(finding.stage for finding in results.findings)
        folds = (_fold(s, [f for f in results.findings if f.stage == s]) for s in stages)
        yield card("Every measurement", "On held-out data, by stage.", folds, span=12)


def _fold(stage: str, findings: Sequence[Finding]) -> Html:
    """It is open if a target was missed."""

    def row(finding: Finding) -> list[Children]:
        _, measure, value, interval, n, target, _ = finding.cells()
        tone = "good" if finding.met else "bad"
        aimed = tag(f"span.badge.{tone}", "met" if finding.met else "missed"), f" {target}"
        return [(measure, target and tag("div", aimed)), value, interval, n]

    missed = sum(finding.met is False for finding in findings)
    listed = table(("measure", "value", "95% interval", "n"), map(row, findings), ("value", "n"))
    title = tag("summary", f"{stage} ", tag("span.badge.bad", f"{missed} missed") if missed else "")
    return tag("details.findings", title, listed, open="" if missed else None)


def _dot(score: Score, by_tokens: bool) -> Dot:
    success = score.success
    hint = f"{score.subject} at {score.effort}: {_hint(success)}; {score.tokens.value:.0f} tokens"
    x = score.tokens.value if by_tokens else EFFORTS.index(score.effort)
    return Dot(x, success.value, success.low, success.high, score.effort[0].upper(), hint)


def _hint(finding: Finding) -> str:
    _, _, value, interval, n, *_ = finding.cells()
    return f"{value} ({interval}, n = {n})" if interval else f"{value} (n = {n})"


def _badge(passed: bool) -> Html:
    return tag("span.badge.good", "yes") if passed else tag("span.badge.bad", "no")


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


def _tiles(summary: RunSummary, results: Results) -> Iterator[Html]:
    def tile(name: str, value: str, note: str) -> Html:
        return tag("div", tag("span", name), tag("b", value), tag("small", note))

    run = summary.run
    total, active = (summary.metric("release", n) for n in ("parameters", "active_parameters"))
    if total and active:
        note = f"{count(active)} active for a token" if active < total else "dense"
        yield tile("Parameters", count(total), note)
    cached = sum(outcome.cached for outcome in run.outcomes.values())
    seconds = run.seconds or sum(outcome.seconds for outcome in run.outcomes.values())
    yield tile(
        "Time", duration(seconds), f"{len(run.outcomes) - cached} stages made, {cached} cached"
    )
    if tokens := summary.metric("pack", "train_tokens"):
        yield tile("Corpus", count(tokens), "tokens to train on")
    keyed = {finding.key: finding for finding in results.findings}
    if row := keyed.get("bits_per_byte"):
        yield tile("Bits per byte", f"{row.value:.3g}", row.interval)

    def success(subject: str) -> list[float]:
        return [
            s.success.value for s in results.scores if (s.subject, s.effort) == (subject, "max")
        ]

    if student := success("student"):
        note = f"SFT: {fmean(sft):.0%}" if (sft := success("sft")) else "mean of the domains"
        yield tile("Sampled success at max", f"{fmean(student):.0%}", note)
    if row := keyed.get("draft/tokens_per_pass"):
        yield tile("Tokens a pass, drafted", f"{row.value:.3g}", row.interval)


def _provenance(summary: RunSummary) -> Iterator[Html]:
    run = summary.run
    rows = [
        (
            name,
            state(summary, name)[1],
            tag("code", outcome.address),
            summary.manifests[name].kernels if name in summary.manifests else None,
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
