"""The parts of a page. Each is written three times: in words, in HTML, and as a Python model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

Action = tuple[str, str | None]
"""An element's id, and the text to enter in it; None is a click."""

WORDS = ("amber", "basil", "cedar", "delta", "ember", "flint", "grove", "hazel", "indigo", "jade")
WORDS_OF_TABLE = (*WORDS, "kelp", "lotus", "maple", "nickel")


@dataclass(frozen=True)
class Widget:
    statement: str
    html: str
    script: str
    """It has `$(id)`, `on(id, handler)`, which redraws, and must define `draw`."""
    moves: Sequence[Sequence[Action]]
    """What a user may do next."""
    model: Callable[[Sequence[Action]], dict[str, str]]
    """The text of each element after some actions."""


def _buttons(**labels: str) -> str:
    return " ".join(
        f'<button id="{name.replace("_", "-")}">{label}</button>' for name, label in labels.items()
    )


def _clicks(*names: str) -> list[list[Action]]:
    return [[(name, None)] for name in names]


def counter(rng: Random) -> Widget:
    start, step = rng.randint(3, 40), rng.randint(2, 9)
    low, high = start - rng.randint(step + 1, 2 * step), start + rng.randint(step + 1, 3 * step)

    def model(actions: Sequence[Action]) -> dict[str, str]:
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

    def model(actions: Sequence[Action]) -> dict[str, str]:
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

    def model(actions: Sequence[Action]) -> dict[str, str]:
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

    def model(actions: Sequence[Action]) -> dict[str, str]:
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
