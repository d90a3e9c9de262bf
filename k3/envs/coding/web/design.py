"""A page to build: its brief, a reference, and hidden scenarios."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

from k3.envs.coding.web.widgets import WORDS, Action, Widget, cart, counter, queue, table

PAGE = "index.html"
WIDTH, HEIGHT = 896, 448
# By level: how many widgets, and from which.
LEVELS: tuple[tuple[int, tuple[Callable[[Random], Widget], ...]], ...] = (
    (1, (counter,)),
    (1, (cart, queue)),
    (3, (table, cart, queue)),
)
SCENARIOS = {1: (3, 6, 9), 3: (3, 8)}
"""The moves in each of a widget's scenarios, by the number of widgets."""

_HTML = """\
<!doctype html>
<meta charset="utf-8">
<style>
body {{ margin: 0; background: {paper}; color: #222; font: 16px sans-serif; }}
h1 {{ margin: 0; padding: {gap}px; background: {accent}; color: #fff; font-size: 24px; }}
main {{ display: flex; gap: {gap}px; padding: {gap}px; }}
section {{ flex: 1; padding: {gap}px; background: #fff; border-radius: {radius}px; }}
h2 {{ margin: 0 0 8px; font-size: 18px; }}
button {{ border: 0; padding: 6px 12px; background: {accent}; color: #fff; }}
</style>
<h1>{title}</h1>
<main>{sections}</main>
<script>
const $ = id => document.getElementById(id);
{scripts}
</script>
"""
_SCOPE = """\
{{
const on = (id, handler) => $(id).onclick = () => {{ handler(); draw(); }};
{script}
draw();
}}"""
_BRIEF = """\
Build the page in the picture, as {page} with any .css and .js files beside it. It is viewed at \
{width} × {height}, with no network. The background is {paper}, the header and the buttons \
{accent}, and the gaps {gap}px. Each #name below is an element's id.

{widgets}

Use HTML, CSS and JavaScript alone: a page with an image, a canvas, SVG or a frame fails, and so \
does one that logs an error. Reply without calling a tool when you have finished."""


@dataclass(frozen=True)
class Scenario:
    actions: tuple[Action, ...]
    expected: tuple[tuple[str, str], ...]
    """Ids, and the text that each shows afterwards."""


@dataclass(frozen=True)
class Design:
    brief: str
    reference: str
    scenarios: tuple[Scenario, ...]


@functools.lru_cache(maxsize=1024)
def design_of(level: int, seed: int) -> Design:
    rng = Random(seed)
    count, makers = LEVELS[level - 1]
    widgets = [make(rng) for make in rng.sample(makers, count)]
    look = {
        "paper": "#" + bytes(rng.randint(205, 240) for _ in "rgb").hex(),
        "accent": "#" + bytes(rng.randint(20, 150) for _ in "rgb").hex(),
        "gap": rng.choice((8, 12, 16)),
    }
    reference = _HTML.format(
        title=" ".join(rng.sample(WORDS, 2)).title(),
        radius=rng.choice((0, 6, 12)),
        sections="".join(f"\n<section>{widget.html}</section>" for widget in widgets),
        scripts="\n".join(_SCOPE.format(script=widget.script) for widget in widgets),
        **look,
    )
    statements = "\n".join(f"- {widget.statement}" for widget in widgets)
    brief = _BRIEF.format(page=PAGE, width=WIDTH, height=HEIGHT, widgets=statements, **look)
    scenarios = (found for widget in widgets for found in _scenarios(widget, SCENARIOS[count], rng))
    return Design(brief, reference, tuple(scenarios))


def _scenarios(widget: Widget, lengths: tuple[int, ...], rng: Random) -> Iterator[Scenario]:
    """Each ends in a view of its own, so a page that does nothing fails them all."""
    views = [widget.model(())]
    for length in lengths:
        while True:
            moves = rng.choices(widget.moves, k=length)
            actions = tuple(action for move in moves for action in move)
            if (view := widget.model(actions)) not in views:
                break
        views.append(view)
        yield Scenario(actions, tuple(view.items()))
