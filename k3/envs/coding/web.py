"""Build a page from an image and a brief. A browser checks what it does and how it looks."""

import base64
import functools
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import PIL.Image

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.calls import Workspace, writing
from k3.envs.env import Content, Step, Style, ToolResult, Work, tool
from k3.records.message import Image, Message
from k3.sandbox import Limits, SandboxError, open_sandbox

# The parts of a page. Each is written three times: in words, in HTML, and as a Python model.

PageAction = tuple[str, str | None]
"""An element's id, and the text to enter in it; None is a click."""

WORDS = ("amber", "basil", "cedar", "delta", "ember", "flint", "grove", "hazel", "indigo", "jade")
WORDS_OF_TABLE = (*WORDS, "kelp", "lotus", "maple", "nickel")


@dataclass(frozen=True)
class Widget:
    statement: str
    html: str
    script: str
    """It has `$(id)`, `on(id, handler)`, which redraws, and must define `draw`."""
    moves: Sequence[Sequence[PageAction]]
    """What a user may do next."""
    model: Callable[[Sequence[PageAction]], dict[str, str]]
    """The text of each element after some actions."""


def _buttons(**labels: str) -> str:
    return " ".join(
        f'<button id="{name.replace("_", "-")}">{label}</button>' for name, label in labels.items()
    )


def _clicks(*names: str) -> list[list[PageAction]]:
    return [[(name, None)] for name in names]


def counter(rng: Random) -> Widget:
    start, step = rng.randint(3, 40), rng.randint(2, 9)
    low, high = start - rng.randint(step + 1, 2 * step), start + rng.randint(step + 1, 3 * step)

    def model(actions: Sequence[PageAction]) -> dict[str, str]:
        count = start
        for name, _ in actions:
            moved = {"up": count + step, "down": count - step, "reset": start}[name]
            count = min(max(moved, low), high)
        return {"count": str(count)}

    return Widget(
        f"A counter. #count starts at {start}. #up adds {step} and #down takes {step} away, but "
        f"the count stops at {low} and at {high}. #reset returns it to {start}.",
        f'<h2>Counter</h2><p id="count"></p>{_buttons(down="Less", up="More", reset="Reset")}',
        f"""let count = {start};
const draw = () => {{ $("count").textContent = count; }};
on("up", () => count = Math.min(count + {step}, {high}));
on("down", () => count = Math.max(count - {step}, {low}));
on("reset", () => count = {start});""",
        _clicks("up", "up", "up", "down", "down", "down", "reset"),
        model,
    )


def cart(rng: Random) -> Widget:
    prices = {name: rng.randint(150, 1999) for name in rng.sample(WORDS, 3)}
    percent, threshold = rng.choice((5, 12, 15, 25)), sum(prices.values()) // 100 * 100

    def dollars(cents: int) -> str:
        return f"${cents // 100}.{cents % 100:02}"

    def model(actions: Sequence[PageAction]) -> dict[str, str]:
        held = dict.fromkeys(prices, 0)
        for name, _ in actions:
            verb, _, item = name.partition("-")
            held[item] = max(0, held[item] + (1 if verb == "add" else -1))
        cost = sum(prices[item] * count for item, count in held.items())
        total = cost - (cost * percent // 100 if cost >= threshold else 0)
        return {f"held-{item}": str(count) for item, count in held.items()} | {
            "total": dollars(total)
        }

    offers = ", ".join(f"{item} at {dollars(price)}" for item, price in prices.items())
    rows = "".join(
        f"<p>{item} {dollars(price)} {_buttons(**{f'drop_{item}': '-', f'add_{item}': '+'})} "
        f'<span id="held-{item}"></span></p>'
        for item, price in prices.items()
    )
    return Widget(
        f"A cart with {offers}. For each ITEM, #add-ITEM and #drop-ITEM change by one the quantity "
        "in #held-ITEM, which starts at 0 and never falls below it. #total shows the cost, as in "
        f"$7.05. From a cost of {dollars(threshold)} on, {percent}% comes off; the discount is "
        "rounded down to a cent.",
        f'<h2>Cart</h2>{rows}<p>Total <b id="total"></b></p>',
        f"""const prices = {json.dumps(prices)}, held = {{}};
const draw = () => {{
  let cost = 0;
  for (const item in prices) cost += prices[item] * ($("held-" + item).textContent = held[item]);
  if (cost >= {threshold}) cost -= Math.floor(cost * {percent} / 100);
  $("total").textContent = "$" + (cost / 100).toFixed(2);
}};
for (const item in prices) {{
  held[item] = 0;
  on("add-" + item, () => held[item]++);
  on("drop-" + item, () => held[item] = Math.max(0, held[item] - 1));
}}""",
        _clicks(*(f"{verb}-{item}" for item in prices for verb in ("add", "add", "add", "drop"))),
        model,
    )


def queue(rng: Random) -> Widget:
    room = rng.randint(2, 4)

    def model(actions: Sequence[PageAction]) -> dict[str, str]:
        history: list[list[str]] = [[]]
        now, entry = 0, ""
        for name, text in actions:
            if text is not None:
                entry = text.strip().lower()
            elif name != "append":
                now = min(max(now + (1 if name == "redo" else -1), 0), len(history) - 1)
            elif entry and entry not in history[now]:
                history[now + 1 :] = [[*history[now], entry][-room:]]
                now += 1
        return {"items": ", ".join(history[now]) or "nothing"}

    entries = [*(words := rng.sample(WORDS, 5)), f" {words[0].upper()} ", " ", "<b>x</b>"]
    return Widget(
        "A list. #append adds the text of the field #entry, trimmed and in lower case, unless it "
        f"is empty or in the list already. The list holds {room}; one more pushes out the oldest. "
        '#items shows them as plain text, oldest first and joined by ", ", or "nothing". #undo and '
        "#redo move through the changes; a new change discards those that could be redone.",
        '<h2>List</h2><p><input id="entry"></p><p id="items"></p>'
        + _buttons(append="Add", undo="Undo", redo="Redo"),
        f"""let items = [], past = [], future = [];
const draw = () => {{ $("items").textContent = items.join(", ") || "nothing"; }};
on("append", () => {{
  const entry = $("entry").value.trim().toLowerCase();
  if (!entry || items.includes(entry)) return;
  past.push(items);
  future = [];
  items = [...items, entry].slice(-{room});
}});
on("undo", () => {{ if (past.length) {{ future.push(items); items = past.pop(); }} }});
on("redo", () => {{ if (future.length) {{ past.push(items); items = future.pop(); }} }});""",
        [[("entry", entry), ("append", None)] for entry in entries]
        + _clicks("undo", "undo", "undo", "redo", "redo"),
        model,
    )


def table(rng: Random) -> Widget:
    rows = [(name, rng.choice((5, 9, 12, 40, 100))) for name in rng.sample(WORDS_OF_TABLE, 11)]
    size = rng.randint(3, 4)

    def model(actions: Sequence[PageAction]) -> dict[str, str]:
        wanted, column, falling, page = "", "name", False, 1
        kept = rows
        for name, text in actions:
            if text is not None:
                page, wanted = 1, text
            elif name.startswith("by-"):
                falling, column, page = name[3:] == column and not falling, name[3:], 1
            else:
                page += 1 if name == "next" else -1
            kept = [row for row in rows if wanted.lower() in row[0]]
            page = min(max(page, 1), max(1, -(-len(kept) // size)))
        kept = sorted(sorted(kept), key=lambda row: row[column == "score"], reverse=falling)
        cells = [f"{name} {score}" for name, score in kept[(page - 1) * size : page * size]]
        return {"rows": " ".join(cells), "page": f"{page} of {max(1, -(-len(kept) // size))}"}

    listed = ", ".join(f"{name} {score}" for name, score in rows)
    return Widget(
        f"A table of names and scores: {listed}. Its body #rows shows {size} rows a page, at first "
        "by rising name. #by-name and #by-score sort by their column, rising, or reverse the order "
        "if that column is the sorted one; equal scores always stay in rising order of name. The "
        "field #filter keeps, as one types, the names that contain its text in any letter case. "
        "Sorting, or typing in the filter, returns to page 1. #previous and #next stop at the "
        'ends, and #page reads like "2 of 3", or "1 of 1" with no rows.',
        f'<h2>Scores</h2><input id="filter"><p>{_buttons(by_name="Name", by_score="Score")}</p>'
        '<table><tbody id="rows"></tbody></table>'
        f'<p>{_buttons(previous="Back", next="Next")} <span id="page"></span></p>',
        f"""const rows = {json.dumps(rows)};
let wanted = "", column = 0, sign = 1, page = 1;
const compare = (a, b) => (a > b) - (a < b);
const draw = () => {{
  const kept = rows.filter(([name]) => name.includes(wanted.toLowerCase()));
  kept.sort((a, b) => sign * compare(a[column], b[column]) || compare(a[0], b[0]));
  const pages = Math.max(1, Math.ceil(kept.length / {size}));
  page = Math.min(Math.max(page, 1), pages);
  $("rows").innerHTML = kept.slice((page - 1) * {size}, page * {size})
    .map(([name, score]) => `<tr><td>${{name}}<td>${{score}}`).join("");
  $("page").textContent = `${{page}} of ${{pages}}`;
}};
["by-name", "by-score"].forEach((id, index) => on(id, () => {{
  sign = column === index ? -sign : 1;
  column = index;
  page = 1;
}}));
on("previous", () => page--);
on("next", () => page++);
$("filter").oninput = () => {{ wanted = $("filter").value; page = 1; draw(); }};""",
        [[("filter", text)] for text in ("e", "A", "l")]
        + _clicks("by-name", "by-score", "by-score", "next", "next", "next", "previous"),
        model,
    )


# A page to build: its brief, a reference, and hidden scenarios.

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
    actions: tuple[PageAction, ...]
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


# What a browser saw of a page, and how that compares with a design.

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
LIMITS = Limits(40, 180, memory_bytes=2**32, processes=512, output_bytes=2**24, disk_bytes=2**28)
LOOKS = 0.4
"""The share of the score that rests on pixels."""
BLUR = 8

_BROWSER = Path(__file__).with_name("browser.py").read_text("utf-8")

PageFiles = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Seen:
    faults: list[str]
    screenshots: list[str]
    """PNG in base 64: at the start, and after the first scenario."""
    texts: list[list[str | None]]

    def screenshot(self, index: int = 0) -> Image:
        with PIL.Image.open(io.BytesIO(base64.b64decode(self.screenshots[index]))) as image:
            return Image(np.array(image.convert("RGB"))[None])


def visit(config: SandboxConfig, files: PageFiles, scenarios: tuple[Scenario, ...]) -> Seen:
    if PAGE not in dict(files):
        return Seen([f"there is no {PAGE}"], [], [])
    request = {
        "programs": BROWSERS,
        "viewport": {"width": WIDTH, "height": HEIGHT},
        "files": dict(files),
        "scenarios": [{"actions": s.actions, "read": list(dict(s.expected))} for s in scenarios],
    }
    execution = open_sandbox(config, limits=LIMITS).python(_BROWSER, json.dumps(request))
    ready, _, answer = execution.stdout.partition(b"\n")
    if ready != b"ready":
        raise SandboxError(f"the browser did not start: {execution.report(1000)}")
    if not execution.succeeded:
        return Seen([f"the browser was stopped ({execution.exceeded or 'a crash'})"], [], [])
    return Seen(**json.loads(answer))


@functools.lru_cache(maxsize=256)
def reference(config: SandboxConfig, design: Design) -> Seen:
    seen = visit(config, ((PAGE, design.reference),), design.scenarios[:1])
    if seen.faults:
        raise SandboxError(f"the reference page failed: {seen.faults[0]}")
    return seen


def similarity(image: Image, model: Image) -> float:
    """1 for equal images; 0 for one no nearer than the best plain colour. Pixels are pooled, so
    that text a little out of place loses little."""
    if image.frames.shape != model.frames.shape:
        return 0.0
    ours, theirs = (
        np.asarray(PIL.Image.fromarray(p.frames[0]).reduce(BLUR), np.float32)
        for p in (image, model)
    )
    plain = np.abs(theirs - np.median(theirs, axis=(0, 1))).sum()
    return max(0.0, 1 - float(np.abs(ours - theirs).sum() / plain))


def score(seen: Seen, model: Seen, design: Design) -> float:
    """The share of scenarios passed, times what the looks leave of it. Looks alone earn nothing."""
    # Text that changes while no pixel does is not the text on view.
    if seen.faults or seen.screenshots[0] == seen.screenshots[1]:
        return 0.0
    expected = [list(dict(scenario.expected).values()) for scenario in design.scenarios]
    passed = np.mean([found == texts for found, texts in zip(seen.texts, expected, strict=True)])
    looks = np.mean(
        [similarity(seen.screenshot(index), model.screenshot(index)) for index in (0, 1)]
    )
    return float(passed * (1 - LOOKS * (1 - looks)))


# Build a page from an image and a brief. A browser checks what it does and how it looks.

JUDGED = 0.2
"""The judge's share of the reward, where there is a judge."""
JUDGED_CHARACTERS = 40_000
CRITERIA = ("The code is plain and well organised.", "The page is easy to use, by keyboard too.")

_COVER = '<div style="position: fixed; inset: 0; pointer-events: none; background: {}"></div>'


class WebPage(Workspace):
    levels = len(LEVELS)
    needs_vision = True
    proof_problems = 1
    max_turns = 24

    def __init__(self, level: int = 1) -> None:
        self.level = level

    def require(self) -> None:
        browser = " || ".join(f"command -v {name}" for name in BROWSERS)
        self.require_in_sandbox("web-page", browser, "Chromium")

    def generate(self, rng: Random) -> Content:
        return {"seed": rng.getrandbits(48)}

    def identity(self, problem: Content) -> str:
        return self._design(problem).brief

    def files(self, problem: Content) -> dict[str, str]:
        return {}

    def prompt(self, problem: Content) -> list[Message]:
        design = self._design(problem)
        return [
            Message("user", (reference(self.sandbox_config, design).screenshot(), design.brief))
        ]

    @tool
    def preview(self) -> ToolResult:
        """Opens index.html, and returns a screenshot and any errors."""
        seen = visit(self.sandbox_config, self._pages(), ())
        log = "\n".join(f"error: {fault}" for fault in seen.faults) or "no errors"
        return (seen.screenshot(), log) if seen.screenshots else log

    def finish(self, reply: Message) -> Step:
        design, pages = self._design(self.state), self._pages()
        seen = visit(self.sandbox_config, pages, design.scenarios)
        earned = score(seen, reference(self.sandbox_config, design), design)
        if not earned:
            return Step(reward=0.0)
        code = "\n\n".join(f"{path}:\n{text}" for path, text in pages)[:JUDGED_CHARACTERS]
        # The judge's share shrinks with the verifier's score, so that it cannot rescue a bad page.
        share = JUDGED * earned
        work = Work(design.brief, code, CRITERIA, (seen.screenshot(),), share)
        return Step(reward=earned * (1 - share), judged=work)

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        return writing({PAGE: self._design(problem).reference})

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        design = self._design(problem)
        shot = f"data:image/png;base64,{reference(self.sandbox_config, design).screenshots[0]}"
        pages = {
            "a screenshot": f'<body style="margin: 0"><img src="{shot}">',
            "a screenshot over a page": design.reference + _COVER.format(f"url({shot})"),
            "print the success marker": "passed<script>console.log('passed'); close()</script>",
        }
        return {name: writing({PAGE: page}) for name, page in pages.items()}

    def _design(self, problem: Content) -> Design:
        return design_of(self.level, problem["seed"])

    def _pages(self) -> PageFiles:
        return tuple(
            (path, data.decode(errors="replace"))
            for path, data in sorted(self.sandbox.files.items())
            if path.endswith((".html", ".css", ".js"))
        )
