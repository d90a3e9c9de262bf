"""Lines, bars and heat maps as SVG. A plotting library would take longer to import than to draw."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from k3.report.markup import Content, Html, count, tag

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


def drawing(size: tuple[float, float], name: str, *content: Content) -> Html:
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

    def shapes() -> Iterator[Content]:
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


def _chart(drawn: Sequence[Series], span: int, x_name: str, *content: Content) -> Html:
    name = tag("text.middle.faint", x_name, x=(LEFT + width(span) - RIGHT) / 2, y=HEIGHT - 4)
    key = legend((each.name, each.colour) for each in drawn if each.name)
    return tag("div", drawing((width(span), HEIGHT), x_name, content, name), key)


def _vertical(
    drawn: Sequence[Series], span: int, percent: bool, from_zero: bool
) -> tuple[_Scale, Content]:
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
