"""Lines, bars, heat maps and the run's graph, as SVG. A plotting library would be slower."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from statistics import fmean

from k3.pipeline.progress import clock
from k3.pipeline.report.summary import RunSummary
from k3.records.html import Children, Html, count, join, tag

HEIGHT = 190
LEFT, RIGHT, TOP, BOTTOM = 40, 10, 10, 34
DOTTED = 24
"""A line of no more points shows them, and one of more is smoothed over its faint self."""


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    label: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    """A class of the style sheet."""
    dots: Sequence[Dot]

    def finite(self) -> "Series":
        dots = [dot for dot in self.dots if math.isfinite(dot.x) and math.isfinite(dot.y)]
        return Series(self.name, self.colour, dots)


@dataclass(frozen=True)
class Cell:
    colour: str
    strength: float
    hint: str
    label: str = ""


class _Scale:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self.low, self.high, self.start, self.end = low, high, start, end

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return self.start + min(max(share, 0), 1) * (self.end - self.start)


def ticks(low: float, high: float, most: int = 5) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        margin = abs(low) / 10 or 1
        low, high = (low - margin if low else 0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(f * power for f in (1, 2, 5, 10, 20) if (high - low) / (f * power) <= most)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [index * step for index in range(first, last + 1)]


def width(span: int) -> int:
    """Of a card's inside at the page's full width, where a unit of a drawing is one pixel."""
    return span * 99 - 46


def drawing(size: tuple[float, float], name: str, *content: Children) -> Html:
    box = f"0 0 {size[0]:g} {size[1]:g}"
    style = f"min-width:{0.75 * size[0]:.0f}px;max-width:{1.4 * size[0]:.0f}px"
    return tag(
        "div.scroll", tag("svg", content, viewBox=box, role="img", aria_label=name, style=style)
    )


def lines(
    series: Iterable[Series],
    x_name: str,
    *,
    span: int = 4,
    percent: bool = False,
    marks: Sequence[tuple[float, str]] = (),
) -> Html | None:
    """`marks` name the places on the x axis where something new begins."""
    drawn = [finite for each in series if (finite := each.finite()).dots]
    if not drawn:
        return None
    xs = [dot.x for each in drawn for dot in each.dots]
    labelled = any(dot.label for each in drawn for dot in each.dots)
    x_ticks = ticks(
        min(xs) if labelled else 0, max(xs) if labelled else max(*xs, span + 1), span + 1
    )
    x = _Scale(x_ticks[0], x_ticks[-1] if labelled else max(*xs, 1), LEFT, width(span) - RIGHT)
    y, grid = _vertical(drawn, span, percent, from_zero=False)
    axis = [_below(x(tick), count(tick)) for tick in x_ticks if tick <= x.high]
    rules = [
        (
            tag("line.mark", x1=x(at), x2=x(at), y1=TOP, y2=y.start),
            tag("text.faint", text, x=x(at) + 4, y=TOP + 11),
        )
        for at, text in marks
    ]
    return _chart(drawn, span, x_name, grid, axis, rules, (_line(each, x, y) for each in drawn))


def bars(
    series: Iterable[Series], groups: Sequence[str], x_name: str, *, span: int = 4
) -> Html | None:
    """Shares, with their intervals. A dot's `x` is the index of its group."""
    drawn = [finite for each in series if (finite := each.finite()).dots]
    if not drawn:
        return None
    y, grid = _vertical(drawn, span, percent=True, from_zero=True)
    pitch = (width(span) - LEFT - RIGHT) / len(groups)
    thick = min(34, 0.8 * pitch / len(drawn))

    def bar(place: int, each: Series, dot: Dot) -> Html:
        middle = LEFT + (dot.x + 0.5) * pitch + (place - (len(drawn) - 1) / 2) * thick
        left, tall = middle - thick / 2 + 1, max(y.start - y(dot.y), 0.5)
        top = y(dot.y if dot.high is None else dot.high)
        return tag(
            f"g.{each.colour}",
            tag("title", dot.hint),
            tag("rect.bar", x=left, y=y.start - tall, width=thick - 2, height=tall, rx=2),
            _interval(dot, middle, y),
            tag("text.value", f"{100 * dot.y:.0f}", x=middle, y=top - 3) if thick > 14 else None,
        )

    axis = [_below(LEFT + (i + 0.5) * pitch, group) for i, group in enumerate(groups)]
    shapes = [bar(place, each, dot) for place, each in enumerate(drawn) for dot in each.dots]
    return _chart(drawn, span, x_name, grid, axis, shapes)


def heat(
    cells: Sequence[Sequence[Cell | None]],
    rows: Sequence[str],
    columns: Sequence[str],
    x_name: str,
    *,
    span: int,
) -> Html:
    """Labels are thinned out where they would collide."""
    left = 12 + 6.2 * max(map(len, rows))
    across = (width(span) - left) / len(columns)
    down = min(50, max((HEIGHT - BOTTOM) / len(rows), 3))
    gap, bottom = (2 if min(across, down) > 8 else 0), down * len(rows)

    def shapes() -> Iterator[Children]:
        for row, own in enumerate(cells):
            for column, cell in enumerate(own):
                if cell is None:
                    continue
                x, y = left + column * across, row * down
                strength = min(max(cell.strength, 0), 1) if math.isfinite(cell.strength) else 0
                place = {"x": x, "y": y, "width": across - gap, "height": down - gap}
                look = {"rx": gap or None, "fill_opacity": 0.06 + 0.94 * strength}
                yield tag(f"rect.bar.{cell.colour}", tag("title", cell.hint), **place, **look)
                if down > 13 and across > 6.5 * len(cell.label) + 4:
                    kind = "text.value.inverse" if strength > 0.55 else "text.value"
                    yield tag(kind, cell.label, x=x + (across - gap) / 2, y=y + down / 2 + 2.5)

    side = [
        tag("text.end", rows[row], x=left - 6, y=(row + 0.5) * down + 3)
        for row in range(0, len(rows), math.ceil(13 / down))
    ]
    under = [
        tag("text.middle", columns[i], x=left + (i + 0.5) * across - gap / 2, y=bottom + 14)
        for i in range(0, len(columns), math.ceil((6.2 * max(map(len, columns)) + 6) / across))
    ]
    name = tag("text.middle.faint", x_name, x=(left + width(span)) / 2, y=bottom + 30)
    return drawing((width(span), bottom + BOTTOM), x_name, shapes(), side, under, name)


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    return tag("div.legend", (tag(f"span.{colour}", name) for name, colour in entries))


def _chart(drawn: Sequence[Series], span: int, x_name: str, *content: Children) -> Html:
    name = tag("text.middle.faint", x_name, x=(LEFT + width(span) - RIGHT) / 2, y=HEIGHT - 4)
    key = legend((each.name, each.colour) for each in drawn if each.name)
    return tag("div", drawing((width(span), HEIGHT), x_name, content, name), key)


def _vertical(
    drawn: Sequence[Series], span: int, percent: bool, from_zero: bool
) -> tuple[_Scale, Children]:
    ends = (end for each in drawn for dot in each.dots for end in (dot.y, dot.low, dot.high))
    values = [end for end in ends if end is not None and math.isfinite(end)]
    low, high = 0 if from_zero else min(values), max(values)
    if percent and max(abs(low), abs(high)) <= 1:
        low, high = max(min(low, 0.9), 0), min(max(high, 0.1), 1)
    marks = ticks(low, high)
    y = _Scale(marks[0], marks[-1], HEIGHT - BOTTOM, TOP + 4)
    name: Callable[[float], str] = (lambda v: f"{100 * v:.3g}%") if percent else count
    grid = [
        (
            tag("line.grid", x1=LEFT, x2=width(span) - RIGHT, y1=y(tick), y2=y(tick)),
            tag("text.end", name(tick), x=LEFT - 6, y=y(tick) + 3.5),
        )
        for tick in marks
    ]
    return y, grid


def _below(x: float, text: str) -> Html:
    return tag("text.middle", text, x=x, y=HEIGHT - BOTTOM + 14)


def _interval(dot: Dot, x: float, y: _Scale) -> Html | None:
    if dot.low is None or dot.high is None or not math.isfinite(dot.high - dot.low):
        return None
    return tag("line.interval", x1=x, x2=x, y1=y(dot.low), y2=y(dot.high))


def _line(series: Series, x: _Scale, y: _Scale) -> Html:
    dots, values = series.dots, [dot.y for dot in series.dots]

    def path(kind: str, heights: Iterable[float]) -> Html:
        points = (f"{x(dot.x):.1f},{y(at):.1f}" for dot, at in zip(dots, heights, strict=True))
        return tag(kind, points=" ".join(points))

    if len(dots) > DOTTED:
        # The window shrinks towards the ends, where a lopsided one would lag behind the curve.
        reach = [min(len(dots) // 40 + 1, i, len(dots) - 1 - i) for i in range(len(dots))]
        smooth = (fmean(values[i - r : i + r + 1]) for i, r in enumerate(reach))
        return tag(f"g.{series.colour}", path("polyline.raw", values), path("polyline", smooth))
    marks = [
        (
            _interval(dot, x(dot.x), y),
            tag(
                "circle",
                tag("title", dot.hint or f"{series.name} at {dot.x:g}: {dot.y:.4g}"),
                cx=x(dot.x),
                cy=y(dot.y),
                r=6.5 if dot.label else 2.6,
            ),
            dot.label and tag("text.letter", dot.label, x=x(dot.x), y=y(dot.y) + 3),
        )
        for dot in dots
    ]
    return tag(f"g.{series.colour}", path("polyline", values), marks)


WIDE, TALL, ROW, GRAPH_TOP = 118, 42, 56, 26
PARTS = {
    "Data": ("data", "tokenizer", "pack", "import"),
    "Base": ("base",),
    "Pretraining": ("pretrain",),
    "Fine-tuning": ("sft", "dpo", "reward", "budgets"),
    "Student": ("distill", "average"),
    "Controls": ("more",),
    "Shipping": ("quantize", "draft", "evaluate", "release"),
}
TEACHERS = "teachers"
"""Stands for all specialists, whose thirty edges would hide the rest."""
STATES = {
    "made": "made by this run; the bar is its time",
    "cached": "found in the store",
    "begun": "begun",
    "waiting": "not reached",
}


def state(summary: RunSummary, stage: str) -> tuple[str, str]:
    """One of `STATES`, and the words for it."""
    if (outcome := summary.run.outcomes.get(stage)) is None:
        return (
            ("begun", "not finished") if stage in summary.run.begun else ("waiting", "not reached")
        )
    if not outcome.cached:
        return "made", duration(outcome.seconds)
    found = "reused" if outcome.reused else "cached"
    manifest = summary.manifests.get(stage)
    return "cached", f"{found} ({duration(manifest.seconds)})" if manifest else found


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 59.95 else clock(seconds)


def graph(summary: RunSummary) -> Html:
    """A column for each part of the life, read from top to bottom; on a phone, a list."""
    run = summary.run
    columns = [(part, list(names)) for part, names in groupby(run.stages, partial(_part, summary))]
    pitch = min(max((width(12) - WIDE) / max(len(columns) - 1, 1), WIDE + 24), 1.5 * WIDE)
    wide = max(width(12), (len(columns) - 1) * pitch + WIDE)
    places = {
        name: (column * pitch, GRAPH_TOP + row * ROW)
        for column, (_, names) in enumerate(columns)
        for row, name in enumerate(names)
    }
    boxes: dict[str, tuple[float, float, float, float]] = {
        name: (x, y, WIDE, TALL) for name, (x, y) in places.items()
    }
    frame = None
    if own := [place for name, place in places.items() if name.startswith("rl-")]:
        (left, top), (right, bottom) = min(own), (max(x for x, _ in own), max(y for _, y in own))
        x, y, w, h = boxes[TEACHERS] = (
            left - 5,
            top - 5,
            right - left + WIDE + 10,
            bottom - top + TALL + 10,
        )
        frame = tag("rect.frame", x=x, y=y, width=w, height=h, rx=10)
    heads = [
        tag("text.head", _fit(part), x=i * pitch + 2, y=12) for i, (part, _) in enumerate(columns)
    ]
    edges = [_edge(boxes[parent], boxes[child]) for parent, child in _edges(summary)]
    longest = max((outcome.seconds for outcome in run.outcomes.values()), default=0) or 1
    nodes = [_node(summary, name, *place, longest) for name, place in places.items()]
    tall = max(y + h for _, y, _, h in boxes.values()) + 4
    states = {state(summary, name)[0] for name in run.stages}
    key = legend((words, name) for name, words in STATES.items() if name in states)
    drawn = drawing((wide, tall), "stages", frame, heads, edges, nodes)
    listed = (
        tag(f"li.{kind}", tag("b", name), words)
        for name in run.stages
        for kind, words in [state(summary, name)]
    )
    return join([tag("div.wide", drawn, key), tag("ul.narrow", listed)])


def _fit(name: str) -> str:
    return name if len(name) <= 17 else f"{name[:9]}…{name[-6:]}"


def _part(summary: RunSummary, stage: str) -> str:
    first, _, rest = stage.partition("-")
    if first == "rl":
        return "RL" if rest in summary.domains else f"RL: {rest.rpartition('-')[0]}"
    return next((part for part, names in PARTS.items() if first in names), stage)


def _edges(summary: RunSummary) -> Iterator[tuple[str, str]]:
    """Without those that a longer way implies."""
    run = summary.run
    parents = run.parents | {name: outcome.parents for name, outcome in run.outcomes.items()}
    direct: dict[str, set[str]] = {}
    for child, names in parents.items():
        for parent in names:
            if child.startswith("rl-") and parent.startswith("rl-"):
                yield parent, child
            elif parent in run.stages:
                source, target = (TEACHERS if n.startswith("rl-") else n for n in (parent, child))
                direct.setdefault(target, set()).add(source)

    def ancestors(name: str) -> set[str]:
        found, pending = set[str](), [name]
        while pending:
            fresh = direct.get(pending.pop(), set()) - found
            found |= fresh
            pending += fresh
        return found

    for child, own in direct.items():
        implied = {ancestor for parent in own for ancestor in ancestors(parent)}
        yield from ((parent, child) for parent in sorted(own - implied))


def _edge(source: tuple[float, ...], target: tuple[float, ...]) -> Children:
    (x, y, w, h), (to_x, to_y, _, _) = source, target
    if x == to_x and to_y - y == ROW:
        middle = x + w / 2
        route, tip = f"M{middle:g} {y + h:g}V{to_y - 4:g}", f"M{middle:g} {to_y:g}l-3.5-5h7z"
    else:
        start, end = (
            y + TALL / 2 + (h > TALL) * 5,
            GRAPH_TOP + TALL / 2 if to_y < GRAPH_TOP else to_y + TALL / 2,
        )
        # Within a column it passes the stages between on their left.
        out, bend = (x, x - 16) if x == to_x else (x + w, (x + w + to_x) / 2 - 2)
        turn = max(-6, min(6, (end - start) / 2))
        away = 6 if out > bend else -6
        route = (
            f"M{out:g} {start:g}H{bend + away:g}Q{bend:g} {start:g} {bend:g} {start + turn:g}"
            f"V{end - turn:g}Q{bend:g} {end:g} {bend + 6:g} {end:g}H{to_x - 4:g}"
        )
        tip = f"M{to_x:g} {end:g}l-5-3.5v7z"
    return tag("path.edge", d=route), tag("path.tip", d=tip)


def _node(summary: RunSummary, stage: str, x: float, y: float, longest: float) -> Html:
    kind, words = state(summary, stage)
    outcome = summary.run.outcomes.get(stage)
    share = outcome.seconds / longest if outcome and not outcome.cached else 0
    return tag(
        f"g.node.{kind}",
        tag("title", outcome.path if outcome else stage),
        tag("rect", x=x, y=y, width=WIDE, height=TALL, rx=6),
        tag("text.name", _fit(stage), x=x + 8, y=y + 16),
        tag("text", words, x=x + 8, y=y + 30),
        tag("rect.bar", x=x + 8, y=y + 34.5, width=share * (WIDE - 16), height=3, rx=1.5),
    )
