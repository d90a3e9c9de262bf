"""What the `evaluate` stage found."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from k3.config.tasks import EFFORTS
from k3.records.finding import Finding
from k3.records.results import Mix, NeedleCell, Results, Score
from k3.report.charts import Cell, Dot, Series, bars, heat, legend, lines
from k3.report.markup import Content, Html, card, count, table, tag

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
